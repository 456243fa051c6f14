"""The rules of `paceline check` for manifests. They must load without pydantic, which is slow.

`kubeflow.manifest.check_objects` runs them.
Errors are what a cluster refuses at once: see `structure` and `admission`. Everything that goes
wrong later is a warning: see `warnings`, which also says how to add one.
"""
