"""What a recipe should compute. `replay` computes it, and `compare` holds a run against it."""
