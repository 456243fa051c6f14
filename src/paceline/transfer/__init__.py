"""Copy sets of files from anywhere: in parallel, resumable and verified."""
