"""Runs a linear layer and its cross-entropy on a few rows at a time, so that no logits are kept."""
