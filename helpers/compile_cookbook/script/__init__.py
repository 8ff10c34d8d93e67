"""Checking a training script that knows nothing of this project.

`check` launches it twice or more. On each rank, `main` runs it as `__main__` while `steps` records
its optimizer steps, `models` finds what they belong to, and `graphs` what ran compiled. The judge
compares the runs, and `faults` names the fix for a failure of a known kind.
"""
