"""The objects that an operator keeps for a PyTorchJob. No I/O."""
