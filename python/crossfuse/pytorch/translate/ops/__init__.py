"""The translations, by family. Importing a family enters it in the table."""

from crossfuse.pytorch.translate.context import TRANSLATIONS
from crossfuse.pytorch.translate.ops import (  # noqa: F401
    attention,
    bags,
    convolution,
    creation,
    grouped,
    indexing,
    pointwise,
    pooling,
    products,
    quantized,
    random,
    reductions,
    searching,
    selection,
    sorting,
    special,
    triangular,
    views,
)

__all__ = ["TRANSLATIONS"]
