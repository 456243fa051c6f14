"""Capture a model's graph with torch.export, so that it can be served without its class."""
