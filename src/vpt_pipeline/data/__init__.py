"""Text normalization, labels, labelled examples, dataset loading, splitting and sampling."""
