"""An optional operator for PyTorchJobs: it watches, asks `reconcile`, and acts."""
