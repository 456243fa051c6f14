"""What would be submitted to a cluster, in each of the forms that one may serve."""
