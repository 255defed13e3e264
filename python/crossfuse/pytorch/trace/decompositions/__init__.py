"""The ops that are rewritten into others while PyTorch traces, ahead of the partitioner."""
