"""The engine that checks a job, whether that is a notebook's recipe or a user's script.

Start at `engine.run_check`, which asks each of the `questions/` in turn. A question gets the runs
that it needs from `Runs`, and the `baselines/` say what the compiled run is compared with.
"""
