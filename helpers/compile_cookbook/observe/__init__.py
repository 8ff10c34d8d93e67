"""Inside a rank: one `recorder` of tensors, and one watcher of compiled `graphs`.

A recipe calls the recorder through `job.record`. For a script, `hooks` call it.
"""
