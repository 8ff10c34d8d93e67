"""Run a function or a command on fresh ranks.

The caller (`client`) hands work to an `agent` process, which starts the ranks (`starting`), watches
them (`watch/`), and removes them all if the caller dies. All of these processes talk through the
files of one directory (`protocol`).

To use a framework's own launcher, the agent starts one process that runs it (`frameworks/`). Each
of the framework's workers then leaves the same files as any other rank (`in_rank/`).
"""
