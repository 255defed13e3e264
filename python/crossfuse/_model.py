"""Saving a model, and running a saved one. Only saving imports PyTorch."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from crossfuse import _native
from crossfuse._devices import find_device, find_device_to_load
from crossfuse.errors import InvalidArgumentError

if TYPE_CHECKING:
    from torch.export import ExportedProgram


@dataclass(frozen=True)
class Signature:
    """The types of an entry point's inputs and results, such as `f32[s0, 384]`."""

    inputs: dict[str, str]
    outputs: tuple[str, ...]


class ModelState:
    """One caller's copy of the buffers that a model updates. Its calls run one at a time."""

    def __init__(self, state: _native.ModelState, entries: Mapping[str, Signature]) -> None:
        self._state, self._entries = state, entries

    def __call__(self, /, *inputs: Any, **named: Any) -> tuple[Any, ...]:
        """Runs the first entry point."""
        return self.run(next(iter(self._entries)), *inputs, **named)

    def run(self, entry: str, /, *inputs: Any, **named: Any) -> tuple[Any, ...]:
        """Takes and returns arrays that speak DLPack. Results are on the device if an input is."""
        if named and entry in self._entries:
            rest = list(self._entries[entry].inputs)[len(inputs) :]
            if set(named) != set(rest):
                raise InvalidArgumentError(
                    f"{entry} needs the further inputs {rest}, and was given {list(named)}"
                )
            inputs += tuple(named[name] for name in rest)
        return self._state.run(entry, inputs)

    def reset(self) -> None:
        """Brings back the values that were saved."""
        self._state.reset()

    def copy(self) -> ModelState:
        return ModelState(self._state.copy(), self._entries)


class Model:
    """A loaded model. Calling it uses a state of its own, and `new_state` gives further ones."""

    def __init__(self, model: _native.Model) -> None:
        self._model = model
        self.entries = {
            name: Signature(dict(inputs), tuple(outputs))
            for name, (inputs, outputs) in model.entries.items()
        }
        self.state = self.new_state()

    def __call__(self, /, *inputs: Any, **named: Any) -> tuple[Any, ...]:
        return self.state(*inputs, **named)

    def run(self, entry: str, /, *inputs: Any, **named: Any) -> tuple[Any, ...]:
        return self.state.run(entry, *inputs, **named)

    def new_state(self) -> ModelState:
        return ModelState(self._model.new_state(), self.entries)


def load(
    path: str | os.PathLike[str],
    device: str | _native.Device = "cpu",
    *,
    use_kernels: bool = True,
    check_weights: bool = True,
) -> Model:
    """Maps a saved model. Its kernels are machine code, which `use_kernels=False` ignores."""
    found = find_device_to_load(device) if isinstance(device, str) else device
    return Model(_native.Model(os.fspath(path), found, use_kernels, check_weights))


def save(
    program: ExportedProgram | Mapping[str, ExportedProgram],
    path: str | os.PathLike[str],
    *,
    devices: Iterable[str | _native.Device] = ("cpu",),
) -> None:
    """Writes a program, or several named ones, with kernels for the given devices."""
    from crossfuse.pytorch.export.contents import gather

    named = [devices] if isinstance(devices, str | _native.Device) else devices
    targets = [find_device(device) if isinstance(device, str) else device for device in named]
    contents = gather(program if isinstance(program, Mapping) else {"forward": program})
    _native.save_model(os.fspath(path), *contents, targets, find_device("cpu"))
