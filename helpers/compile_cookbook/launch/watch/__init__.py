"""Watching a launch until it ends, and working out what went wrong if it failed."""
