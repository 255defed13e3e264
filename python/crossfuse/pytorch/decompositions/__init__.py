"""The ops that are rewritten into others while PyTorch traces, ahead of the partitioner."""

from crossfuse.pytorch.decompositions.composites import overriding_composites
from crossfuse.pytorch.decompositions.table import decompositions

__all__ = ["decompositions", "overriding_composites"]
