"""Summaries and comparison tables of fitted models."""
