"""The functions behind `fd.ops`, by family. Importing a family enters it in the table."""

from crossfuse.nvfuser.builder import OPS
from crossfuse.nvfuser.ops import creation, indexing, matmul, pointwise, reductions, views

__all__ = ["OPS", "creation", "indexing", "matmul", "pointwise", "reductions", "views"]
