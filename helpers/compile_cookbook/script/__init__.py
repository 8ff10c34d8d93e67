"""Checking a training script that was not written for this project, without changing it."""
