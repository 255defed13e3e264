"""A program, and the calls that are made of it."""

import math
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

FLOAT8 = torch.float8_e4m3fn
SCOPE = {"torch": torch, "F": F, "checkpoint": checkpoint, "FLOAT8": FLOAT8}
# After the tensors: distinct indices, indices that repeat, an int and a float.
EXTRAS = "i", "j", "n", "f"
SMALLEST_SIZE = 3


@dataclass(frozen=True)
class Memory:
    """What one or more arguments lie in."""

    dtype: torch.dtype
    # "data" is new in each step, a "buffer" and a "parameter" last, and "history" is computed from
    # a parameter.
    role: str


@dataclass(frozen=True)
class Argument:
    name: str
    memory: int
    dims: str  # A letter is one of the step's sizes.
    layout: str  # "dense", "reversed", "channels last" or "gapped".
    offset: int
    shares: int | None  # The memory that it lies in instead, in the steps that alias.
    through_numpy: bool = False  # So that it has a storage of its own, wherever it lies.


@dataclass(frozen=True)
class Step:
    sizes: dict[str, int]
    aliased: bool = False
    shift: int = 0  # Added to the offset of an argument that shares.
    n: int = 2
    f: float = 0.5
    bad_index: bool = False
    calls: int = 1  # Before one backward.
    used: tuple[bool, ...] = ()  # Which results get a gradient.
    change: int | None = None  # The argument or result that is written to before the backward.
    mode: str = "backward"  # Or "batched", "second", "tangent" or "no_grad".


@dataclass
class Scenario:
    seed: int
    memories: list[Memory]
    arguments: list[Argument]
    steps: list[Step]
    dynamic: bool | None = None
    memory_budget: float = 1.0
    statements: list[str] = field(default_factory=list)
    results: list[str] = field(default_factory=list)

    @property
    def source(self):
        names = ", ".join([*(x.name for x in self.arguments), *EXTRAS])
        body = "\n".join([*self.statements, f"return [{', '.join(self.results)}]"])
        return f"def program({names}):\n    " + body.replace("\n", "\n    ") + "\n"

    def function(self):
        scope = dict(SCOPE)
        exec(self.source, scope)
        return scope["program"]

    def __str__(self):
        settings = f"seed {self.seed}, dynamic={self.dynamic}, memory budget {self.memory_budget}"
        parts = map(str, [*self.memories, *self.arguments, *self.steps])
        return "\n".join([settings, *parts, self.source])


class State:
    """The tensors of one run through a scenario. Their elements are small multiples of a half, so
    that most arithmetic on them is exact in any order."""

    CAPACITY = 256

    def __init__(self, scenario):
        self.scenario = scenario
        self.draws = torch.Generator().manual_seed(scenario.seed)
        self.leaves = [self._fresh(memory) for memory in scenario.memories]
        self.flats = self.leaves

    def numbers(self, shape, dtype):
        if dtype.is_complex:
            return torch.view_as_complex(self.numbers((*shape, 2), torch.float32))
        whole = torch.randint(-4, 5, shape, generator=self.draws)
        return (
            whole > 0 if dtype == torch.bool else (whole / (1 + dtype.is_floating_point)).to(dtype)
        )

    def _fresh(self, memory):
        x = self.numbers((self.CAPACITY,), memory.dtype)
        return x.requires_grad_(memory.role in ("parameter", "history"))

    def begin(self, step):
        """The arguments of the step's calls."""
        memories = self.scenario.memories
        for k, memory in enumerate(memories):
            if memory.role == "data":
                self.leaves[k] = self._fresh(memory)
        pairs = zip(self.leaves, memories, strict=True)
        self.flats = [x * 1 if memory.role == "history" else x for x, memory in pairs]
        distinct = torch.randperm(SMALLEST_SIZE, generator=self.draws)[:2]
        repeating = torch.randint(SMALLEST_SIZE, (step.sizes["a"],), generator=self.draws)
        if step.bad_index:
            distinct[-1] = repeating[-1] = 99
        tensors = [self._place(x, step) for x in self.scenario.arguments]
        return [*tensors, distinct, repeating, step.n, step.f]

    def end(self):
        """Steps the parameters, and cuts the buffers off from this step's history."""
        for k, x in enumerate(self.leaves):
            if not x.is_leaf:
                self.leaves[k] = x.detach()
            elif x.requires_grad:
                with torch.no_grad():
                    x.copy_(x.roll(1))

    def _place(self, argument, step):
        sharing = step.aliased and argument.shares is not None
        flat = self.flats[argument.shares if sharing else argument.memory]
        flat = flat[argument.offset + step.shift * sharing :]
        if argument.through_numpy:
            flat = torch.from_numpy(flat.numpy())
        shape = [step.sizes.get(dim) or int(dim) for dim in argument.dims]
        count = math.prod(shape)
        if argument.layout == "gapped":
            return flat[: 2 * count : 2].view(shape)
        if argument.layout == "reversed":
            return flat[:count].view(shape[::-1]).permute([*range(len(shape))][::-1])
        if argument.layout == "channels last" and len(shape) > 2:
            return flat[:count].view(shape[0], *shape[2:], shape[1]).movedim(-1, 1)
        return flat[:count].view(shape)
