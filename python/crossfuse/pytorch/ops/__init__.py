"""The translations, by family. Importing a family enters it in the table."""

from crossfuse.pytorch.context import TRANSLATIONS
from crossfuse.pytorch.ops import (
    creation,
    indexing,
    numbers,
    pointwise,
    pooling,
    random,
    reductions,
    views,
)

__all__ = [
    "TRANSLATIONS",
    "creation",
    "indexing",
    "numbers",
    "pointwise",
    "pooling",
    "random",
    "reductions",
    "views",
]
