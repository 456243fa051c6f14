"""The rules of PyTorchJob and of Kubernetes manifests. Nothing here talks to a cluster."""
