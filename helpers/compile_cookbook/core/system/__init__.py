"""Small helpers for files, paths, signals and imports. None of them imports torch."""
