"""When chunks pay, and how long they are. Both follow from sizes alone, so that results repeat."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from crossfuse.pytorch.chunks.shapes import Unchunkable
from crossfuse.pytorch.tensors import hint


class Limits(NamedTuple):
    least_bytes: int  # Smaller logits are left alone.
    rows: int  # Each chunk reads the weight and its gradient again, which fewer could not hide.
    chunk_bytes: int  # A chunk has more rows than that if it stays within this.


# A processor's chunk should stay in its caches. A GPU's does not, and saves only memory.
LIMITS = {"cpu": Limits(32 << 20, 104, 22 << 20), "cuda": Limits(1 << 30, 8192, 512 << 20)}
# Symbolic rows may grow, and a loop takes any number, so they count as at least this many.
_ASSUMED_ROWS = 2048
_HUGE_BYTES = 1 << 30
# A chunk may also be this share of the rows, up to the number from which products gain no more.
_LEAST_CHUNKS, _AMPLE_ROWS = 5, 512


class Rule:
    """For these logits. It and its methods raise Unchunkable if chunks would not pay."""

    def __init__(self, logits: torch.Tensor, class_dim: int) -> None:
        shape = list(logits.shape)
        self._classes = hint(shape.pop(class_dim)) or 0
        self._rows = math.prod(_ASSUMED_ROWS if (n := hint(size)) is None else n for size in shape)
        self._on_cpu = logits.device.type == "cpu"
        if logits.device.type not in LIMITS or not self._rows * self._classes:
            raise Unchunkable("there is no rule for their size or their device")
        self._limits = LIMITS[logits.device.type]
        self._row_bytes = self._classes * max(logits.element_size(), 4)
        self.rows_vary = not all(isinstance(size, int) for size in shape)
        may_grow = self._on_cpu and self.rows_vary
        self._expected_rows = max(self._rows, _ASSUMED_ROWS) if may_grow else self._rows
        self._require_large()

    def _require_large(self) -> None:
        rows, limits = self._expected_rows, self._limits
        if rows * self._row_bytes < limits.least_bytes or rows < 2 * limits.rows:
            raise Unchunkable("they are small")

    def require_small(self, sums: list[tuple[torch.Tensor, torch.dtype]], repeats: bool) -> None:
        """The gradients that a loop adds up, each with the type that it is added in.

        To compute the logits twice takes time, so it must save more memory.
        """
        for total, dtype in sums:
            logits_bytes = self._expected_rows * self._classes * total.element_size()
            if (hint(total.numel()) or 0) * dtype.itemsize * (1 + repeats) > logits_bytes:
                raise Unchunkable("they are small beside the weight's gradient")

    def require_repeatable(self, products: list[torch.Tensor]) -> None:
        """That the backward may compute these again, which adds a third to the arithmetic.

        A processor wins some of that back from its caches, unless it has matrix units for the type.
        """
        self._expected_rows = self._rows
        self._require_large()
        features = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
        is_quick = features.get("amx_tile") and any(x.element_size() == 2 for x in products)
        if not self._on_cpu or (is_quick and self._rows * self._row_bytes < _HUGE_BYTES):
            raise Unchunkable("the backward would take too long to compute them again")

    @property
    def chunk_length(self) -> int:
        """Longer chunks make for faster products. It shares out the traced rows about evenly."""
        limits, rows = self._limits, max(self._rows, 2 * self._limits.rows)
        share = min(rows // _LEAST_CHUNKS, _AMPLE_ROWS)
        longest = max(limits.rows, limits.chunk_bytes // self._row_bytes, share)
        if self.rows_vary:
            return _round_up(longest)
        return _round_up(rows / math.ceil(rows / longest))


def _round_up(rows: float) -> int:
    return math.ceil(rows / 8) * 8
