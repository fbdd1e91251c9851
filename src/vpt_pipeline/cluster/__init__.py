"""Distributed execution on Dask: the client, and prediction over a directory of tables."""
