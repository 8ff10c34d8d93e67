"""The files that users keep: results, timings and advice, and how older ones are opened."""
