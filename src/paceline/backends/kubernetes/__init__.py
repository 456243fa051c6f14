"""Pods on a real cluster, with nothing of ours installed in it."""
