"""Turns what `torch.export` gives into the contents of a saved model."""
