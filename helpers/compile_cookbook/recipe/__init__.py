"""A notebook's check: `Cookbook`, `Job`, and which runs the verdict needs."""
