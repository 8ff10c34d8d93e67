"""From recordings to a verdict, in pure functions. docs/parity.md explains the method.

`assemble` joins shards, `allowance` says how close is close enough, `compare` and `replicas` give
a comparison for each tensor, and `decide` gives the verdict.
"""
