"""This package finds the models that a rank trains, and their parameters under any wrapper."""
