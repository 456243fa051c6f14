"""What every training API stands on: a `Session`, with its data order, gradients and saves."""
