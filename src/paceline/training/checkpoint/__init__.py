"""What a checkpoint holds, and how it is saved, found and applied."""
