"""What a recipe should compute. `replay` computes it, and `compare` checks a run against it."""
