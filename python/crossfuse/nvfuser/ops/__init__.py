"""The functions behind `fd.ops`, by family. Importing a family enters it in the table."""

from crossfuse.nvfuser.builder import OPS
from crossfuse.nvfuser.ops import (  # noqa: F401
    attention,
    carried,
    creation,
    indexing,
    matmul,
    pointwise,
    reductions,
    views,
)

carried.extend_all()

__all__ = ["OPS"]
