"""MLflow integration: runs, the Kedro hook, and the pyfunc model loader."""
