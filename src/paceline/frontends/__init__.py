"""Turn a script, a command, a function, a config or a manifest into a Job."""
