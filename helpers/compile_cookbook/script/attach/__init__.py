"""Reaching the Python processes that a script or a command starts.

Each interpreter runs `startup.py` before its own code. It does so through this package's .pth file
or, if it belongs to another environment, as `sitecustomize` on PYTHONPATH. `startup.py` makes sure
that the process is in the sandbox. `process.py` does the rest once torch has been imported.
"""
