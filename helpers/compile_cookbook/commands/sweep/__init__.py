"""`compile-cookbook sweep`: read a `grid`, `run` its cells into a `folder`, write a `summary`."""
