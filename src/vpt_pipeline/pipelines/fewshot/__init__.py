"""The `fewshot` pipeline: train one method on k examples per class, and evaluate it."""
