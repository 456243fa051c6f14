"""Which rows each rank trains and validates on, and how they are loaded."""
