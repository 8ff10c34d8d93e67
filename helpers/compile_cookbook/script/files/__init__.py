"""Keeping a script from changing any file that existed before the check.

Each run writes into a layer of its own. `launch/overlay.py` does that in the kernel. Where no
overlay is mounted, `view` does it for the functions that `patches` replaces. After a run,
`protection` sets its new files aside, and at the end puts those of the run as written in place.
"""
