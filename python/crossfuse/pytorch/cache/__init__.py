"""Keeping traced graphs from one process to the next, in PyTorch's caches."""
