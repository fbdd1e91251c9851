"""The `predict` pipeline: classify a table with a saved model."""
