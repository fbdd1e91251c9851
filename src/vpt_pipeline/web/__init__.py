"""The HTTP servers of `vpt label` and `vpt serve`, and their pages."""
