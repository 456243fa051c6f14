"""An optional operator for PyTorchJobs.

`service` is the process. Its `controller` caches the cluster's objects (`informer`) and
runs a `job_pass` for each job that changes, which carries out what `kubeflow.reconcile` decides.
`installation` and `crd` run only on the user's machine.
"""
