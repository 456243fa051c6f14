"""A job, its options and its status, in terms that no backend owns."""
