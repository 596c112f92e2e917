"""The JSON file format and pickling of fitted models."""
