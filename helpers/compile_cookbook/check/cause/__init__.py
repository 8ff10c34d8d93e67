"""From a failed check to its cause and its fix."""
