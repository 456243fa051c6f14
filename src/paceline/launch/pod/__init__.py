"""What a pod on a cluster does around its launcher. Locally, the controller does this."""
