"""Plots of fitted models. Matplotlib is imported when the first plot is drawn."""
