"""Run a Kubernetes manifest on this machine, with processes in place of containers."""
