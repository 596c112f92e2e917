"""Readers that convert tables, streams and Dask frames to typed columns and groupings."""
