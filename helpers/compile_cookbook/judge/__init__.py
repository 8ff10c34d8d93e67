"""From observations to a verdict. docs/parity.md explains the method.

`replay` computes what one process gets, `measure` turns two tensors into a comparison, `audit`
walks a recorded run with both, and `verdict` decides. `measure` and `verdict` are pure functions.
"""
