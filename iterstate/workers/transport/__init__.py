"""Carrying a job and its tasks to a worker, and the results back.

Begin with `worker.py`, whose `Worker` runs tasks on a thread. `process.py`, `executor.py` and
`cluster.py` each have one other kind. `remote_job.py` is the far end of the last two.
"""
