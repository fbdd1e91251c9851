"""Kedro pipelines. In each, pipeline.py defines the graph and nodes.py calls the library."""
