"""A result as people read it: HTML in a notebook, text in a terminal."""
