"""A place to work on a cluster: projects, their members, and notebooks."""
