"""The tables and plots of a timing."""
