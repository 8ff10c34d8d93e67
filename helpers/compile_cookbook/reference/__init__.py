"""What a recipe should compute.

`replay` computes it. `compare` checks a run's gradients against it, and `updates` its new weights.
"""
