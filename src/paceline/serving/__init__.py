"""The model server, and a registered model as a callable."""
