"""Run a job as pods on a Kubernetes cluster, with nothing of ours installed in it."""
