SOON = "StartTime=now+3"
"""Cuts short the wait after a requeue. Slurm fails a job that starts again within a second."""
