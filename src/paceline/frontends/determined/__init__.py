"""Determined's experiment configs: read, check and turn into a Job."""
