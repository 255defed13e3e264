"""Tells Crossfuse where the plugin is, through the entry point in pyproject.toml."""

from pathlib import Path

FOLDER = Path(__file__).parent
