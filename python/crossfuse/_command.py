"""The `crossfuse` console script, which hands over to the C++ command."""

import os
import sys

from crossfuse._devices import PREFIX, plugin_directories


def main() -> None:
    command = PREFIX / "bin" / "crossfuse"
    if not command.exists():
        sys.exit(f"crossfuse: this installation has no command: {command} is missing")
    folders = [os.environ.get("CROSSFUSE_PLUGIN_PATH"), *map(str, plugin_directories())]
    os.environ["CROSSFUSE_PLUGIN_PATH"] = os.pathsep.join(filter(None, folders))
    os.execv(command, ["crossfuse", *sys.argv[1:]])
