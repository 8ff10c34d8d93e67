"""Pure functions that turn recordings into a verdict. docs/parity.md explains the method.

`assemble` joins shards, `tolerances` says how close is close enough, `compare` and `replicas` give
a comparison for each tensor, and `decide` gives the verdict.
"""
