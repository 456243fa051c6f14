"""Run a script, a config or a function on this machine. Each node is a launcher process."""
