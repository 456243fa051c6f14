"""Datasets and models: verified copies of sets of files, weights, and their lineage."""
