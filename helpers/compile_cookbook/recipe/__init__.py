"""Checking a recipe from a notebook: `Cookbook`, `Job`, and the runs that a check launches."""
