"""What a checkpoint of the Trainer holds, and how it is saved, found and applied."""
