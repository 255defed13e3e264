"""The two questions that can be asked of one call. PyTorch is imported only when one is asked."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any

from crossfuse.pytorch.inspection.comparison import Comparison
from crossfuse.pytorch.inspection.explanation import Explanation


def explain(
    fn: Callable[..., Any], /, *args: Any, options: Mapping[str, Any] | None = None, **kwargs: Any
) -> Explanation:
    """Compiles `fn`, calls it once, and returns what ran and where the time went.

    The result prints as a report, and shows as a page in a notebook.
    """
    from crossfuse.pytorch.inspection.measure import measure

    return measure(fn, args, kwargs, options)


def compare(
    fn: Callable[..., Any],
    /,
    *args: Any,
    options: Mapping[str, Any] | None = None,
    case_folder: str | os.PathLike[str] | None = None,
    **kwargs: Any,
) -> Comparison:
    """Calls `fn` once, and holds each compiled graph to eager's, with a float64 run as the judge.

    If they diverge, the result names the first op that does, and a case that `crossfuse run`
    replays is written in `case_folder`, or else in the temporary folder.
    """
    from crossfuse.pytorch.inspection.trial import try_graphs

    return try_graphs(fn, args, kwargs, options, case_folder)
