"""What the command line does: execute notebooks, sweep over them, and choose an exit status."""
