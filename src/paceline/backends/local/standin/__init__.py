"""Stand in for the image and the cluster, so that a manifest runs on this machine."""
