"""The `advise` command tries each placement of torch.compile on a script, without editing it.

A placement is a few lines of Python and the place where they go. The ranks execute exactly the
lines that the advice shows, at the place where it shows them.
"""
