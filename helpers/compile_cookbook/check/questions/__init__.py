"""One module for each line of the checklist. Each has an `ask` function that returns an Answer."""
