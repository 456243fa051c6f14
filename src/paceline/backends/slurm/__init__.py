"""Run a job on Slurm. Its batch script is the controller, and each node's launcher a job step."""
