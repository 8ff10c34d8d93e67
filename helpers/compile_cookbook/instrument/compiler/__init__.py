"""Watching what torch.compile does on a rank, and changing its settings from outside."""
