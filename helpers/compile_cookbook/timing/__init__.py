"""This package measures how fast the recipes run once they have been checked.

referee.py starts a group of ranks for each variant (group.py), and lets one group train at a time
(turns.py). The ranks communicate over a link whose bandwidth can be limited (link.py).
"""
