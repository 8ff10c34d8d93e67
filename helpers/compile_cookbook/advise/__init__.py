"""The `advise` command finds what makes a script's steps faster, without editing the script.

Each candidate is a patch. Its runs see the patched files in their sandbox, so what is timed and
checked is exactly what the advice shows. Start reading at `Search.run` in search.py.
"""
