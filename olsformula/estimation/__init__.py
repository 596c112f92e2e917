"""The fitting pipeline, its result records, model updates and batches of fits."""
