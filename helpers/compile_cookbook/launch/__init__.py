"""Run a function on fresh ranks.

The caller (`client`) hosts the rendezvous store and hands work to an `agent` process, which starts
each `rank` through torch elastic and removes them all if the caller dies. They talk through the
files of one directory (`protocol`).

To use a framework's own launcher, the agent starts one process (`hosted`) that runs it, and each of
the framework's workers calls a `worker`, which leaves the same files as a rank.
"""
