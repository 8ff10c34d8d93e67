"""`advise`: trying a stack's orders on a script from outside.

An order is a few lines of Python. The ranks execute those very lines where the advice puts them.
"""
