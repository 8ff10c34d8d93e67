"""`compile-cookbook sweep` runs each combination of recipe and parameters in a YAML file.

One combination is called a cell of the grid.
"""
