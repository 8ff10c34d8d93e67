"""Reaching the Python processes that a script or a command starts.

Each interpreter runs `startup.py` before its own code: through a .pth file of this package or,
in another environment, as `sitecustomize` on PYTHONPATH. That makes sure that the process is in the
sandbox, and leaves the rest to `process.py`, for when torch has been imported.
"""
