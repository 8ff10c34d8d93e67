"""Settings, topology, recordings and results. Nothing here imports the rest of the project."""
