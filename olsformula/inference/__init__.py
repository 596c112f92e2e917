"""Hypothesis tests, multiple testing, ANOVA and model selection on a `FitResult`."""
