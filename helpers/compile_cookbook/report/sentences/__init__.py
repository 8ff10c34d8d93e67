"""These modules turn the kinds and facts that the judge returns into a report's sentences."""
