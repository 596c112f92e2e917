"""Influence measures, residual tests and collinearity diagnostics for a `FitResult`."""
