"""The `torch.compile` backend. A graph goes through `trace`, `translate` and `run` in turn."""
