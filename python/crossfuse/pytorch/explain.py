"""A report of what a compiled function runs. PyTorch is imported only when one is asked for."""

from collections.abc import Callable, Mapping
from typing import Any

from crossfuse._profile import Profile, profile


def explain(
    fn: Callable[..., Any], *args: Any, options: Mapping[str, Any] | None = None
) -> Profile:
    """Compiles `fn`, calls it once, and returns what ran. The result prints as a report."""
    import torch

    from crossfuse.pytorch.backend import crossfuse

    compiled = torch.compile(fn, backend=crossfuse, options=dict(options) if options else None)
    with profile() as result:
        compiled(*args)
    return result
