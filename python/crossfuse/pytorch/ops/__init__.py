"""The translations, by family. Importing a family enters it in the table."""

from crossfuse.pytorch.context import TRANSLATIONS
from crossfuse.pytorch.ops import (
    creation,
    float8,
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
    "float8",
    "indexing",
    "numbers",
    "pointwise",
    "pooling",
    "random",
    "reductions",
    "views",
]
