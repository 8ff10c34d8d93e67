"""Keeping a checked job away from the user's files and from the network.

The kernel does the refusing: through overlay mounts with everything else read-only (`overlay`),
or otherwise through Landlock. A library that every program of the job loads (`native/`, built by
`library`) sends the writes that no overlay takes to the run's own folder (`layer`), and sends
connections to a `gateway` that lets only downloads through. `protection` holds all of this for the
runs of one check. docs/sandbox.md describes it for users.
"""
