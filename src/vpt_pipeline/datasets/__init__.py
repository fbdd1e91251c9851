"""Kedro datasets. All writes are atomic, so a killed run leaves no partial file."""
