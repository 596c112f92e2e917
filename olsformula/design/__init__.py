"""The model specification, the sample, and the mapping from rows to a model matrix."""
