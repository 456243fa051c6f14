"""Kubernetes manifests: read them, check them, and make a Job of them."""
