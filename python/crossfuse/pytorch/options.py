"""The `options` of `torch.compile`."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from typing import Any, get_args

from crossfuse._native import Device
from crossfuse._products import Preference
from crossfuse.errors import InvalidArgumentError

# The device that is no plugin's: the interpreter that defines what a graph means.
REFERENCE = "reference"
# The options that Inductor's modes stand for. Any other mode changes nothing.
_MODES = {
    "reduce-overhead": {"cuda_graphs": True},
    "max-autotune": {"autotune": True, "cuda_graphs": True},
    "max-autotune-no-cudagraphs": {"autotune": True},
}


@dataclasses.dataclass(frozen=True)
class Options:
    device: str | None = None
    strict: bool = False
    numerics: str = "eager"
    check: bool | str | os.PathLike[str] = False  # A path is the folder for failing cases.
    autotune: bool = False
    cuda_graphs: bool = False
    replay: bool = False
    shortcuts: bool = True
    freezing: bool = False
    products: Preference = "auto"

    @staticmethod
    def parse(given: Mapping[str, Any] | None, mode: str | None = None) -> Options:
        values: dict[str, Any] = {**_MODES.get(mode or "", {}), **(given or {})}
        known = [field.name for field in dataclasses.fields(Options)]
        if unknown := [name for name in values if name not in known]:
            raise InvalidArgumentError(
                f"unknown option {', '.join(map(repr, unknown))}; "
                f"Crossfuse's options are {', '.join(known)}"
            )
        if isinstance(values.get("device"), Device):
            values["device"] = values["device"].id
        options = Options(**values)
        if not isinstance(options.device, str | None):
            raise InvalidArgumentError(f'device is a name such as "cuda:0", not {options.device!r}')
        for name in ("strict", "autotune", "cuda_graphs", "replay", "shortcuts", "freezing"):
            if not isinstance(value := getattr(options, name), bool):
                raise InvalidArgumentError(f"{name} is True or False, not {value!r}")
        if options.numerics not in ("eager", "fast"):
            raise InvalidArgumentError(f'numerics is "eager" or "fast", not {options.numerics!r}')
        if options.products not in get_args(Preference):
            raise InvalidArgumentError(
                f'products is "auto", "generated" or "library", not {options.products!r}'
            )
        if not isinstance(options.check, bool | str | os.PathLike):
            raise InvalidArgumentError(f"check is True, False or a folder, not {options.check!r}")
        if options.check and options.numerics != "eager":
            raise InvalidArgumentError('check needs numerics="eager": others have no error bounds')
        if options.check and options.cuda_graphs:
            raise InvalidArgumentError("check cannot see a replay, so cuda_graphs must be off")
        return options
