"""Makes a scenario from a seed. Each statement is tried in eager, so that most are valid."""

import random
import warnings

import torch

from program_fuzzer.scenario import (
    EXTRAS,
    FLOAT8,
    SCOPE,
    SMALLEST_SIZE,
    Argument,
    Memory,
    Scenario,
    State,
    Step,
)
from program_fuzzer.statements import KINDS

FLOATS = [torch.float32] * 6 + [torch.float64, torch.bfloat16, torch.float16]
OTHERS = [torch.int64, torch.int8, torch.bool, torch.complex64, FLOAT8]
TYPES = ["torch.bfloat16", "torch.float16", "torch.float32", "torch.int32", "torch.bool"]
MODES = {"backward": 14, "batched": 1, "second": 1, "tangent": 1, "no_grad": 1}
LARGEST_VALUE = 200


def generate(seed):
    rng = random.Random(seed)
    memories, arguments = _inputs(rng)
    steps = _steps(rng, resized=rng.random() < 0.25)
    scenario = Scenario(seed, memories, arguments, steps, dynamic=rng.choice([None] * 11 + [True]))
    scenario.memory_budget = rng.choice([1.0] * 9 + [0.0])
    with warnings.catch_warnings(action="ignore"):
        _Writer(rng, scenario).write(rng.randint(2, 7))
    return scenario


def _inputs(rng):
    training, main = rng.random() < 0.65, rng.choice(FLOATS)
    shape = rng.choice(["ab"] * 5 + ["aa", "aa", "a", "2ab", "22ab"])
    memories, arguments = [], []
    for k in range(rng.randint(2, 3)):
        learns = training and (k == 0 or rng.random() < 0.3)
        dtype = (
            main if rng.random() < 0.7 else rng.choice(FLOATS if learns else FLOATS + OTHERS * 3)
        )
        roles = ["parameter", "parameter", "history"] if learns else ["data", "buffer", "buffer"]
        memory, shares = Memory(dtype, rng.choice(roles)), None
        if k > 0 and rng.random() < 0.25:
            shares = rng.randrange(k)
            memory = memories[shares]
        memories.append(memory)
        in_numpy = memory.role in ("data", "buffer") and memory.dtype not in (
            torch.bfloat16,
            FLOAT8,
        )
        arguments.append(
            Argument(
                name=f"x{k}",
                memory=k,
                dims=shape if rng.random() < 0.85 else rng.choice([shape[-1], ""]),
                layout=rng.choice(["dense"] * 4 + ["reversed", "channels last", "gapped"]),
                offset=rng.choice([0, 0, 1, 3, 40]),
                shares=shares,
                through_numpy=in_numpy and shares is not None and rng.random() < 0.25,
            )
        )
    return memories, arguments


def _steps(rng, resized):
    def sizes():
        return {dim: rng.randint(SMALLEST_SIZE, 5) for dim in "ab"}

    first, varied = sizes(), rng.random() < 0.2
    return [
        Step(
            sizes=sizes() if resized else first,
            aliased=rng.random() < 0.6,
            shift=rng.choice([0, 0, 1]),
            n=rng.choice([2, 3, 4, 5]) if varied else 2,
            f=rng.choice([0.5, -1.0, 2.0]) if varied else 0.5,
            bad_index=k > 0 and rng.random() < 0.08,
            calls=rng.choice([1, 1, 1, 2]),
            used=tuple(rng.random() < 0.8 for _ in range(3)),
            change=rng.randrange(6) if rng.random() < 0.2 else None,
            mode=rng.choices(list(MODES), list(MODES.values()))[0],
        )
        for k in range(3)
    ]


def _storage(x):
    return x.untyped_storage()._cdata


class _Writer:
    def __init__(self, rng, scenario):
        self.rng, self.scenario = rng, scenario
        self.names = [x.name for x in scenario.arguments]
        # For each name, the memory that it may lie in, in any step.
        self.homes = {x.name: self._root(x) for x in scenario.arguments}
        self.inexact = set()  # Of those memories.
        # An argument that the last statement read, and that the next is to update, as a module does
        # with its running statistics. The backward still needs what was read.
        self.running = None
        self.readers = []

    def _root(self, argument):
        shares = argument.shares
        return argument.name if shares is None else self._root(self.scenario.arguments[shares])

    def _replay(self):
        state, step = State(self.scenario), self.scenario.steps[0]
        names = [x.name for x in self.scenario.arguments] + list(EXTRAS)
        scope = SCOPE | dict(zip(names, state.begin(step), strict=True))
        exec("\n".join(self.scenario.statements), scope)
        return scope

    def write(self, count):
        scenario, rng = self.scenario, self.rng
        for _ in range(20 * count):
            complete = len(scenario.statements) >= count and not self.running
            if complete or not self._try_statement():
                break
        made = self.names[len(scenario.arguments) :]
        scenario.results = made[-1:] + rng.sample(self.names, rng.choice([0, 0, 1, 1, 2]))
        scenario.results += [name for name in self.readers if name not in scenario.results]

    def _pick(self):
        return self.rng.choice(self.names + self.names[-2:])

    def _try_statement(self):
        """Returns whether more may follow."""
        rng, scope = self.rng, self._replay()
        kinds = [kind for kind in KINDS if kind.writes or not self.running]
        kind = rng.choices(kinds, [kind.weight for kind in kinds])[0]
        template, x, y = rng.choice(kind.templates), self._pick(), self._pick()
        if kind.writes and (self.running or rng.random() < 0.5):
            x = self.running or rng.choice(self.scenario.arguments).name
        if kind.reads_state:
            x, y = rng.choice([x, self.names[0]]), self.scenario.arguments[-1].name
        operands = [x, y] if "{y}" in template else [x]
        inexact = any(self.homes[name] in self.inexact for name in operands)
        # Where eager cannot tell that an operand overlaps the target, its result is not defined.
        overlaps = kind.writes and len(operands) == 2 and self.homes[x] == self.homes[y]
        # PyTorch can update a float8 list in place, but has no kernel for the functional form.
        untraceable = "_foreach_" in template and scope[x].dtype == FLOAT8
        if (kind.jumps and inexact) or overlaps or untraceable:
            return True
        d, e = (rng.randrange(max(scope[x].dim(), 1)) for _ in range(2))
        text = template.format(x=x, y=y, d=d, e=e, c=rng.choice([2, -1, 0.5]), t=rng.choice(TYPES))
        name = f"v{len(self.names)}"
        if not kind.writes:
            text = f"{name} = {text}"
        elif rng.random() < 0.2:
            text = f"with torch.no_grad():\n    {text}"
        try:
            exec(text, scope)
        except (RuntimeError, IndexError, TypeError, ValueError, ZeroDivisionError):
            if kind.fails:
                self.scenario.statements.append(text)
            return not kind.fails
        target = x if kind.writes else name
        if not _is_tame(scope[target]):
            return True
        self.scenario.statements.append(text)
        self.running = None
        if not kind.writes:
            # With other sizes or strides, these may return a view.
            may_view = kind is KINDS[0] or _storage(scope[name]) == _storage(scope[x])
            self.homes[name] = self.homes[x] if may_view else name
            self.names.append(name)
            if scope[name].requires_grad:
                self._maybe_update([x for x in operands if not scope[x].requires_grad], name)
        if inexact or kind.rounds:
            self.inexact.add(self.homes[target])
        return True

    def _maybe_update(self, constants, reader):
        arguments = [x.name for x in self.scenario.arguments]
        read = [self.homes[x] for x in constants if self.homes[x] in arguments]
        if read and self.rng.random() < 0.7:
            self.running = read[0]
            self.readers.append(reader)


def _is_tame(x):
    values = x.detach().abs() if x.is_complex() else x.detach().double().abs()
    return x.numel() < 2000 and x.dim() < 6 and bool((values <= LARGEST_VALUE).all())
