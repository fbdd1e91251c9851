"""Labelling a raw table: `vpt fill`, the active-learning session of `vpt label`, and `vpt discover`."""
