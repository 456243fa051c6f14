"""A small Kubernetes client: JSON requests, watches, exec and port forwarding."""
