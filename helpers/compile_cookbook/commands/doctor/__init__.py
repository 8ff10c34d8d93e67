"""`compile-cookbook doctor`: what this `machine` offers, and whether the `recipes` run on it."""
