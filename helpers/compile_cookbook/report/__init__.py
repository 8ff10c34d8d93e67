"""This package writes the reports: HTML for a notebook, text for a terminal, and JSON."""
