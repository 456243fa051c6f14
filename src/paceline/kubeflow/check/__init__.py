"""What `paceline check` finds in a manifest."""
