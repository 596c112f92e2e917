"""Least squares on unnamed arrays, through the R factor of a QR decomposition."""
