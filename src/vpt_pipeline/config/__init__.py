"""The settings' schema and resolution, and the paths and resource limits of the environment."""
