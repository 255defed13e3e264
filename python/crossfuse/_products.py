"""Who computes a matrix product, in either front end: a generated kernel, or PyTorch's library."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from crossfuse import _native
from crossfuse._native import Device, DType

Preference = Literal["auto", "generated", "library"]
Verdict = tuple[bool, str]  # Whether to generate a product, and why.


@dataclass(frozen=True)
class Chooser:
    """Puts the user's preference, and PyTorch's flags, ahead of the core's rule."""

    device: Device | None = None  # None for the reference interpreter.
    preference: Preference = "auto"
    lowers_float32: bool = False  # The library has been told to multiply f32 in a narrower type.
    offloaded: bool = False  # The library is on the host, and the device has memory of its own.
    # What timing has shown, for a front end's nodes and for the product at hand.
    verdicts: Mapping[Any, Verdict] = field(default_factory=dict)
    verdict: Verdict | None = None

    def choose(
        self, operands: DType, m: int, n: int, tuned: bool = True, **traits: bool
    ) -> tuple[bool, str]:
        """Whether to generate it, and why. `tuned` says that the library has a vendor's kernel.

        The traits are the other flags of the core's ProductRequest.
        """
        if self.preference != "auto":
            return self.preference == "generated", f'the option products is "{self.preference}"'
        if self.device is None:
            return False, "the reference interpreter is slow at products"
        if self.offloaded:
            return True, "the graph is offloaded, and stays on the device"
        if self.lowers_float32 and tuned and operands == DType.f32:
            return False, "PyTorch's float32 matmul precision is lowered"
        return self.verdict or _native.choose_product(self.device, operands, m, n, tuned, **traits)
