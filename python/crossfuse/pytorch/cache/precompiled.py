"""The form that `aot_compile` and the precompile cache save, whose loading skips Dynamo too.

PyTorch would keep only AOTAutograd's entry, and lose the guards and the shortcuts in front of it.
"""

from __future__ import annotations

import pickle
import threading
from collections.abc import Callable
from typing import Any

import torch

from crossfuse.errors import UnsupportedError
from crossfuse.pytorch.cache import key
from crossfuse.pytorch.cache import torch_internals as caches

Function = Callable[..., Any]


def _pack(rebuild: Callable[[], Function]) -> bytes:
    with caches.outside_modes():
        return pickle.dumps((key.BUILD, pickle.dumps(rebuild)))


def _unpack(data: bytes) -> Function:
    """It is rebuilt in its first call, once Dynamo has checked autocast and the like."""
    build, recipe = pickle.loads(data)
    if build != key.BUILD:
        raise UnsupportedError("another build of Crossfuse saved this function; compile it again")
    lock, functions = threading.Lock(), list[Function]()

    def call(*arguments: Any) -> Any:
        if not functions:
            with lock, caches.outside_modes():
                functions[:] = functions or [pickle.loads(recipe)()]
        return functions[0](*arguments)

    disabled: Function = torch.compiler.disable(call)
    return disabled


class SerializableFunction(caches.SerializableCallable):  # type: ignore[misc]
    """What `aot_compile` wants of a backend."""

    def __init__(self, function: Function, data: bytes) -> None:
        self._function, self._data = function, data

    def __call__(self, *arguments: Any) -> Any:
        return self._function(*arguments)

    @classmethod
    def serialize_compile_artifacts(cls, function: Any) -> bytes:
        return bytes(function)

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> SerializableFunction:
        return cls(_unpack(data), data)

    def __bytes__(self) -> bytes:
        return self._data


class _Artifact(caches.BackendCacheArtifact):  # type: ignore[misc]
    def after_deserialization(self) -> Function:
        return _unpack(self.content)


def for_aot_compile(function: Function, rebuild: Callable[[], Function]) -> Function:
    return SerializableFunction(torch.compiler.disable(function), _pack(rebuild))


def record(name: str, rebuild: Callable[[], Function] | None) -> None:
    """Replaces what AOTAutograd has left for the precompile cache."""
    caches.PrecompileContext.take_artifact(name)
    if rebuild:
        caches.PrecompileContext.record_artifact(_Artifact(name, _pack(rebuild)))
