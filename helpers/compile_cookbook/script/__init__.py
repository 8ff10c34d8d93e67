"""Checking a training script that knows nothing of this project: which runs its verdict needs."""
