"""Absorption of factors with many levels, without building their dummy columns."""
