"""Finding plugins and their devices."""

from __future__ import annotations

import functools
import os
import warnings
from pathlib import Path

from crossfuse import _native

# Not resolved: in a build tree this file is a link, and bin/ and lib/ lie beside the link.
PREFIX = Path(__file__).absolute().parent
_OWN_PLUGINS = PREFIX / "lib" / "crossfuse" / "plugins"


@functools.cache
def installed_plugins() -> tuple[Path, ...]:
    """The plugin files, or folders of them, that packages declare under `crossfuse.plugins`."""
    from importlib import metadata  # Slow, and a saved model seldom needs it.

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
    return [_OWN_PLUGINS, *declared]


@functools.cache
def _add_directory(directory: Path) -> None:
    _native.add_plugin_directory(str(directory))


@functools.cache
def _add_directories() -> None:
    for directory in plugin_directories():
        _add_directory(directory)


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


def find_device_to_load(name: str) -> _native.Device:
    """As `find_device`, but other packages are searched only for a plugin that Crossfuse lacks."""
    if not os.path.isfile(_OWN_PLUGINS / f"crossfuse_{name.partition(':')[0]}.so"):
        return find_device(name)
    _add_directory(_OWN_PLUGINS)
    return _native.find_device(name)
