"""Run a function on fresh ranks.

The caller (`client`) hosts the rendezvous store and hands work to an `agent` process, which starts
each `rank` through torch elastic and removes them all if the caller dies. They talk through the
files of one directory (`protocol`).
"""
