"""Finding plugins and their devices."""

from __future__ import annotations

import functools
import os
import warnings
from importlib import metadata
from pathlib import Path

from crossfuse import _native

# Not resolved: in a build tree this file is a link, and bin/ and lib/ lie beside the link.
PREFIX = Path(__file__).absolute().parent


@functools.cache
def installed_plugins() -> tuple[Path, ...]:
    """The plugin files, or folders of them, that packages declare under `crossfuse.plugins`."""
    paths = []
    for entry in metadata.entry_points(group="crossfuse.plugins"):
        try:
            found = entry.load()
            paths.append(Path(found() if callable(found) else found).absolute())
        except Exception as error:  # One broken package must not take the other devices away.
            warnings.warn(f"crossfuse: skipping the plugin {entry.name}: {error}", stacklevel=2)
    return tuple(paths)


def plugin_directories() -> list[Path]:
    declared = [path if path.is_dir() else path.parent for path in installed_plugins()]
    return [PREFIX / "lib" / "crossfuse" / "plugins", *declared]


@functools.cache
def _add_directories() -> None:
    for directory in plugin_directories():
        _native.add_plugin_directory(str(directory))


def devices() -> list[_native.Device]:
    """Every device of every plugin that can be found."""
    _add_directories()
    return _native.devices()


def load_plugin(path: str | os.PathLike[str]) -> list[_native.Device]:
    """Loads the plugin in this file and returns its devices, which `device` can then name."""
    return _native.load_plugin(os.path.abspath(path))


def find_device(name: str) -> _native.Device:
    """Takes "PLUGIN:INDEX", or "PLUGIN" for its first device."""
    _add_directories()
    return _native.find_device(name)
