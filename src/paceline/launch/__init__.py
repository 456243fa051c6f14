"""The entry point of a composed job's pod: it starts, watches and restarts the ranks."""
