"""Who computes a matrix product, in either front end: a generated kernel, or PyTorch's library."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from crossfuse import _native
from crossfuse._native import Device, DType

Preference = Literal["auto", "generated", "library"]


@dataclass(frozen=True)
class Chooser:
    """Puts the user's preference, and PyTorch's flags, ahead of the core's rule."""

    device: Device | None = None  # None for the reference interpreter.
    preference: Preference = "auto"
    lowers_float32: bool = False  # The library has been told to multiply f32 in a narrower type.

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
        if self.lowers_float32 and tuned and operands == DType.f32:
            return False, "PyTorch's float32 matmul precision is lowered"
        return _native.choose_product(self.device, operands, m, n, tuned, **traits)
