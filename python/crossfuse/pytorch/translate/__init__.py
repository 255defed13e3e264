"""From a graph of ATen ops to one of Crossfuse's, and its wiring to Python's objects."""
