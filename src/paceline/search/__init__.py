"""Hyperparameter search: drawing trials, stopping them early, and ranking them."""
