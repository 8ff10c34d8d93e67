"""Every sentence that a person reads: HTML in a notebook, text in a terminal, and the JSON."""
