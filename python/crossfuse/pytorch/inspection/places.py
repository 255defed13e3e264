"""Finds where in the user's model something runs."""

from __future__ import annotations

import inspect
import itertools
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from crossfuse.pytorch.inspection import torch_internals as dynamo
from crossfuse.pytorch.inspection.explanation import Place
from crossfuse.pytorch.translate.labels import Origin


class Modules:
    """Gives modules their whole paths.

    After a graph break, a graph knows only the module whose `forward` it was made of, and many
    layers may share it. The stack tells which of them is running.
    """

    def __init__(self, fn: Any, caller: Callable[..., Any]) -> None:
        """`caller` is our function that calls the user's `fn`."""
        self._caller = caller.__code__
        self._root = [fn] if isinstance(fn, torch.nn.Module) else []
        self._paths: dict[int, tuple[Any, dict[int, str]]] = {}

    def stack(self) -> list[FrameType]:
        """From the frame that asks outwards, as far as the user's function."""
        frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
        return [*itertools.takewhile(lambda x: x.f_code is not self._caller, frames)][1:]

    def running(self) -> Place:
        selves: list[Any] = [
            x.f_locals.get("self") for x in self.stack() if dynamo.is_module_call(x)
        ]
        modules = [x for x in (*selves, *self._root) if not isinstance(x, dynamo.OptimizedModule)]
        if not modules:
            return Place()
        inner, root = modules[0], modules[-1]
        if id(root) not in self._paths:
            self._paths[id(root)] = root, {id(x): path for path, x in root.named_modules()}
        return Place(self._paths[id(root)][1].get(id(inner), ""), type(inner).__name__)


def place_of(origin: Origin, running: Place) -> Place:
    path, kind = origin.module, origin.module_type
    if path.partition(".")[0] in ("", "self"):
        path = ".".join(filter(None, (running.module, path.partition(".")[2])))
    return Place(path, kind or running.module_type, origin.location, origin.code)
