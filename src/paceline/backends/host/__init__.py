"""What the backends that run processes on this machine share."""
