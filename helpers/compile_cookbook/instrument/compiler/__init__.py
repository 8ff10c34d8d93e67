"""This package watches what torch.compile, or XLA, compiles and runs on a rank."""
