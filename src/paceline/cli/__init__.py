"""The `paceline` command: thin views of the client."""
