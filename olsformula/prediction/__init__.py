"""Predictions, calibration and average marginal effects."""
