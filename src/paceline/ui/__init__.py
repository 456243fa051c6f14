"""The dashboard: a read-only view of the client, served to a browser on this machine."""
