"""Drives a function through a scenario, and compares what is seen with eager's."""

import contextlib
import warnings

import torch
from torch.autograd import forward_ad

from program_fuzzer.scenario import State

TOLERANCES = {torch.bfloat16: 4e-2, torch.float16: 5e-3}


def _snapshot(x):
    x = x.detach().resolve_conj().resolve_neg()
    return x.to(torch.complex128 if x.is_complex() else torch.float64, copy=True)


def _form(x):
    strides = [step for size, step in zip(x.shape, x.stride(), strict=True) if size > 1]
    return x.dtype, tuple(x.shape), strides if x.numel() else None, x.requires_grad


def _sharing(tensors):
    storages = [x.untyped_storage().data_ptr() for x in tensors if x.numel()]
    return [storages.index(storage) for storage in storages]


def _observe(function, scenario):
    """Yields a label and a value for each thing that a user could look at."""
    state = State(scenario)
    for number, step in enumerate(scenario.steps):
        for label, value in _step(function, state, step):
            yield f"step {number}: {label}", value
        state.end()


def _step(function, state, step):
    arguments, results = state.begin(step), []
    tensors = arguments[: len(state.scenario.arguments)]
    if step.mode == "tangent":
        yield from _with_tangent(function, state, arguments)
        return
    for _ in range(step.calls):
        with torch.set_grad_enabled(step.mode != "no_grad"):
            returned = function(*arguments)
        yield "forms of the results", [_form(y) for y in returned]
        yield "sharing of memory", _sharing([*tensors, *returned])
        for k, y in enumerate(returned):
            yield f"result {k}", _snapshot(y)
        for k, flat in enumerate(state.flats):
            yield f"memory {k}", _snapshot(flat)
        results += [y for y, used in zip(returned, step.used, strict=False) if used]
    # What was updated in place has a history too.
    results += [x for x in state.flats if not x.is_leaf]
    roots = [y for y in results if y.requires_grad]
    if not roots or step.mode == "no_grad":
        return
    if step.change is not None:
        changed = [*tensors, *returned][step.change % (len(tensors) + len(returned))]
        with torch.no_grad():
            changed.fill_(1)
    yield from _gradients(state, step, roots)


def _gradients(state, step, roots):
    leaves = [x for x in state.leaves if x.requires_grad and x.is_leaf]
    batch = (2,) if step.mode == "batched" else ()
    seeds = [state.numbers((*batch, *y.shape), y.dtype) for y in roots]
    settings = {"is_grads_batched": bool(batch), "create_graph": step.mode == "second"}
    gradients = torch.autograd.grad(roots, leaves, seeds, allow_unused=True, **settings)
    for k, gradient in enumerate(gradients):
        yield f"gradient {k}", gradient if gradient is None else _snapshot(gradient)
    if step.mode == "second":
        terms = [x.sum() for x in leaves] + [g.square().sum() for g in gradients if g is not None]
        for k, second in enumerate(torch.autograd.grad(sum(terms), leaves)):
            yield f"second derivative {k}", _snapshot(second)


def _with_tangent(function, state, arguments):
    x = arguments[0]
    with forward_ad.dual_level():
        if x.is_floating_point() and x.element_size() > 1 and not x.requires_grad:
            arguments[0] = forward_ad.make_dual(x, state.numbers(x.shape, x.dtype))
        for k, y in enumerate(function(*arguments)):
            primal, tangent = forward_ad.unpack_dual(y)
            yield f"result {k}", _snapshot(primal)
            yield f"tangent {k}", tangent if tangent is None else _snapshot(tangent)


def _run(function, scenario, context=contextlib.nullcontext):
    """All that is seen, and then the error that ended it, or None."""
    seen = []
    with context(), warnings.catch_warnings(action="ignore"):
        try:
            seen.extend(_observe(function, scenario))
        except Exception as error:
            return seen, error
    return seen, None


def _saving_copies():
    """Eager then gives the gradient of the forward that ran, where it would refuse."""
    return torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x)


def _tolerance(scenario):
    names = scenario.source.replace(".half()", "torch.float16") + str(scenario.memories)
    return max([1e-4] + [bound for dtype, bound in TOLERANCES.items() if str(dtype) in names])


def _difference(got, want, tolerance):
    if not isinstance(want, torch.Tensor) or not isinstance(got, torch.Tensor):
        return None if type(got) is type(want) and got == want else f"{got} is not {want}"
    scale = max([1.0, *want.abs().nan_to_num(0, 0, 0).flatten().tolist()])
    try:
        torch.testing.assert_close(got, want, rtol=0, atol=tolerance * scale, equal_nan=True)
    except AssertionError as error:
        return " ".join(str(error).split())
    return None


def _is_fair_refusal(error, step):
    """Those that docs/guide/pytorch.md lists: they name their cause, and give no result."""
    if "double backward" in str(error):
        return step.mode == "second"
    return _is_about_a_change(error) and step.change is not None


def _stops_dynamo(error, scenario):
    """Whether Dynamo fails an assertion of its own, before it has a graph for any backend."""
    if not isinstance(error, AssertionError) or "from user code" not in str(error):
        return False
    torch.compiler.reset()
    unchanged = torch.compile(scenario.function(), backend="eager", dynamic=scenario.dynamic)
    return str(_run(unchanged, scenario)[1]) == str(error)


def _is_about_a_change(error):
    return "modified by an inplace operation" in str(error)


def disagreement(scenario, backend="crossfuse", options=None):
    """How the compiled program differs from eager, or None."""
    want, eager_error = _run(scenario.function(), scenario)
    refused_at = len(want)
    if _is_about_a_change(eager_error):
        want, _ = _run(scenario.function(), scenario, _saving_copies)
    torch.compiler.reset()
    compiled = torch.compile(
        scenario.function(), backend=backend, dynamic=scenario.dynamic, options=options
    )
    with torch._functorch.config.patch(activation_memory_budget=scenario.memory_budget):
        got, error = _run(compiled, scenario)
    assert torch.is_grad_enabled(), "the program has left no_grad on"

    tolerance = _tolerance(scenario)
    for (label, ours), (_, theirs) in zip(got, want, strict=False):
        if difference := _difference(ours, theirs, tolerance):
            return f"{label}: {difference}"
    if len(got) > len(want):
        if "multiple views" in str(eager_error):  # A limit of autograd's, with nothing to compare.
            return None
        return f"{got[len(want)][0]}: eager's error is lost: {eager_error}"
    if len(got) == len(want):
        return None
    label = want[len(got)][0]
    step = scenario.steps[int(label.split()[1].rstrip(":"))]
    as_in_eager = _is_about_a_change(error) and len(got) >= refused_at
    if as_in_eager or _is_fair_refusal(error, step) or _stops_dynamo(error, scenario):
        return None
    return f"{label}: {type(error).__name__}: {error}"
