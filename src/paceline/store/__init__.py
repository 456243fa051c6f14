"""Runs as folders of plain files. Nothing here needs rename or append from the file system."""
