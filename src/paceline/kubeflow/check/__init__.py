"""`paceline check` for manifests. It needs no cluster, and must start without pydantic.

Errors are what a cluster refuses at once: see `structure` and `admission`. Everything that goes
wrong later is a warning: see `warnings`, which also says how to add one.
"""
