"""What the compiled run is compared with: the same job in eager mode, or one process."""
