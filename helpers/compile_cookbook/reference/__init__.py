"""What a run should compute: the float64 `replay`, and what `rounding` alone does to it."""
