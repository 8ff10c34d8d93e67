"""This package has the code that runs inside a rank to observe it, or to change it for one run.

The `Recorder` writes each optimizer step to disk. A recipe calls it through `job.record`. For a
user's script, hooks.py calls it from torch's global hooks. changes/ lists the ways in which one run
can differ from another. Every patch to torch goes through the registry in core/patches.py.
"""
