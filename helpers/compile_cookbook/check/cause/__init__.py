"""This package finds the cause of a failed check, and a fix for it."""
