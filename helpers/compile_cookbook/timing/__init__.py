"""How fast checked recipes run.

The `referee` starts a `group` of ranks for each variant, and gives the groups `turns` on a `link`
that it may shape.
"""
