"""What `compare` returns."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from crossfuse.pytorch.inspection.explanation import Place
from crossfuse.pytorch.inspection.page import plural


@dataclass(frozen=True)
class Result:
    """An output, an updated input or a gradient.

    An error is the largest distance from the float64 run, or for integers the number of elements
    that differ. Without such a run, `eager_error` is None, and the distance is from eager.
    """

    name: str
    agrees: bool
    compiled_error: float
    eager_error: float | None

    def __str__(self) -> str:
        if self.eager_error is None:
            return f"{self.name} is {self.compiled_error:.3g} from eager's, with no float64 run"
        errors = f"{self.compiled_error:.3g} when compiled, and {self.eager_error:.3g} in eager"
        return f"{self.name} has an error of {errors}"


@dataclass(frozen=True)
class Divergence:
    """The earliest stretch of ops that diverges when it is compiled alone, on eager's values."""

    op: str  # Its last.
    place: Place
    ops: list[str]
    result: Result
    case: Path | None  # None if the stretch launches nothing.
    device: str
    is_wrong_kernel: bool  # The device also differs from the reference interpreter.

    def __str__(self) -> str:
        lines = [f"first op: {', '.join(filter(None, (self.op, str(self.place))))}"]
        lines += [f"  {self.place.code}"] if self.place.code else []
        if len(self.ops) > 1:
            shown = self.ops if len(self.ops) <= 12 else [*self.ops[:6], "...", *self.ops[-5:]]
            lines.append(f"  It diverges only when compiled in this stretch: {', '.join(shown)}.")
        lines.append(f"  There, {self.result}.")
        if self.is_wrong_kernel:
            lines.append(f"cause: a kernel on {self.device} differs from the reference interpreter")
        else:
            lines.append(
                "cause: the kernels agree with the reference interpreter, so the op is "
                "mistranslated, or a rounding decides its result here"
            )
        if self.case:
            lines.append(f"to repeat it: crossfuse run {self.case} --device {self.device}")
        return "\n".join(lines)


@dataclass(repr=False)
class Comparison:
    results: list[Result] = field(default_factory=list)  # Up to the first graph that diverges.
    divergence: Divergence | None = None  # None too if no smaller stretch repeats it.
    graphs: int = 0  # How many calls of compiled graphs were compared.
    random_ops: list[str] = field(default_factory=list)  # They cannot be compared.

    @property
    def agrees(self) -> bool:
        """False too if there was nothing to compare."""
        return bool(self.results) and all(result.agrees for result in self.results)

    def __str__(self) -> str:
        if not self.results:
            return "nothing was compared, since no compiled graph had a result that is not random"
        counts = f"{plural(len(self.results), 'result')} of {plural(self.graphs, 'graph')}"
        if wrong := [result for result in self.results if not result.agrees]:
            lines = [f"DIVERGES from eager in {len(wrong)} of {counts}", f"  {wrong[0]}"]
            lines.append(str(self.divergence or "no op diverges when it is compiled apart"))
        else:
            worst = max(self.results, key=lambda result: result.compiled_error)
            lines = [f"agrees with eager in {counts}", f"  at worst, {worst}"]
        if self.random_ops:
            ops = ", ".join(dict.fromkeys(self.random_ops))
            lines.append(f"random ops were left out, and the rest compared in pieces: {ops}")
        return "\n".join(lines)

    __repr__ = __str__
