"""Formula parsing and term expansion. This package does not access data values."""
