"""The copies of frozen tensors that stay on a device to which graphs are offloaded.

They belong to the tensor and not to a graph, so that a prompt's graph and a token's share one copy
of each weight. A copy goes when its tensor does, or when that is seen to have changed.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from crossfuse._native import KeptCopy
from crossfuse.pytorch.freezing import writes


class _Copies(NamedTuple):
    stamp: writes.Stamp
    storage: weakref.ref[Any]  # New memory may have the address of the old.
    on: dict[str, KeptCopy]  # By the device's id.


_frozen = WeakIdKeyDictionary()  # From a tensor to its _Copies, or None before its first use.


def admit(tensors: Iterable[Tensor]) -> None:
    """Lets them stay on any device that they go to."""
    if new := [x for x in tensors if x not in _frozen]:
        writes.watch(new)
        _frozen.update(dict.fromkeys(new))


def finder(device: str) -> Callable[[Tensor], KeptCopy | None]:
    """A runner's `kept_copy`."""

    def find(x: Tensor) -> KeptCopy | None:
        if x not in _frozen:
            return None
        copies: _Copies | None = _frozen[x]
        stamp, storage = writes.stamp(x), x.untyped_storage()
        if copies is None or copies.stamp != stamp or copies.storage() is not storage:
            copies = _frozen[x] = _Copies(stamp, weakref.ref(storage), {})
        return copies.on.get(device) or copies.on.setdefault(device, KeptCopy())

    return find
