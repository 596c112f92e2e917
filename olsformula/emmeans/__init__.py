"""Estimated marginal means and trends, with their contrasts and joint tests."""
