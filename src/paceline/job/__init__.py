"""The Job, its front doors, and the pure rules for its pods. Nothing here runs anything."""
