"""Holds compiled functions to eager PyTorch: values, types, strides, aliasing and gradients."""

import contextlib
import math
import os
from unittest import mock

import torch
from torch.utils._pytree import keystr, tree_leaves, tree_leaves_with_path, tree_map_only

import crossfuse
from crossfuse.pytorch.run.entry import Entry

# Where tensors are made unless a test says otherwise.
TENSORS = os.environ.get("CROSSFUSE_TEST_TENSORS", "cpu")
# The simulated tests run some of the others again, with this set.
DEVICE = os.environ.get("CROSSFUSE_TEST_DEVICE", f"{TENSORS}:0")
DEFAULTS = {}  # Options, which the fixture `shortcuts` adds to.


def compiled(fn, *, dynamic=False, device=DEVICE, strict=True, **options):
    if device == "reference" and TENSORS != "cpu":
        device = DEVICE  # The interpreter takes only CPU tensors.
    options = {"device": device, "strict": strict, **DEFAULTS, **options}
    return torch.compile(fn, backend="crossfuse", fullgraph=True, dynamic=dynamic, options=options)


def leaf(*shape, dtype=torch.float32, device=None):
    return torch.randn(shape, device=device).to(dtype).requires_grad_()


def is_direct(output):
    return output.grad_fn.name() == "CrossfuseBackward"


def tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def duplicate(args):
    """Copies that lie in their storages, and share them, as the originals do."""
    storages = {}

    def copy(x):
        if x.layout != torch.strided or x.is_neg():
            return x
        storage = x.untyped_storage()
        storage = storages.setdefault(storage._cdata, storage.clone())
        view = x.detach().new_empty(0).set_(storage, x.storage_offset(), x.shape, x.stride())
        return view.requires_grad_(x.requires_grad)

    return tree_map_only(torch.Tensor, copy, args)


def _layout(x):
    return [step for size, step in zip(x.shape, x.stride(), strict=True) if size > 1 and x.numel()]


def _sharing(outputs, args):
    everything = [x for x in tensors((outputs, args)) if x.layout == torch.strided and x.numel()]
    addresses = [x.untyped_storage().data_ptr() for x in everything]
    return [addresses.index(address) for address in addresses]


def _differences(what, got, want, exact, tolerance):
    if exact:
        tolerance = {"rtol": 0, "atol": 0}
    for (path, a), b in zip(tree_leaves_with_path(got), tree_leaves(want), strict=True):
        try:
            torch.testing.assert_close(a, b, equal_nan=True, **tolerance)
            if isinstance(b, torch.Tensor) and b.layout == torch.strided:
                assert _layout(a) == _layout(b), f"strides {a.stride()}, not {b.stride()}"
                if exact and b.is_floating_point():
                    a, b = a.float(), b.float()
                    assert ((a.signbit() == b.signbit()) | b.isnan()).all(), "the sign of a zero"
        except AssertionError as error:
            yield f"{what}{keystr(path)}: {' '.join(str(error).split())}"


def _gradients(outputs, args):
    roots = [y for y in tensors(outputs) if y.requires_grad]
    leaves = [x for x in tensors(args) if x.requires_grad]
    if not roots:
        return []
    draws = torch.Generator().manual_seed(1)
    seeds = [torch.randn(y.shape, generator=draws, device="cpu").to(y) for y in roots]
    found = torch.autograd.grad(roots, leaves, seeds, allow_unused=True)
    return [None if x is None else x.contiguous() for x in found]


def _through_wrappers():
    """Hides the shortcut of what has been compiled, which is much quicker than compiling again."""
    return mock.patch.object(Entry, "shortcut", property(lambda _: None))


def check(fn, *calls, exact=False, rtol=None, atol=None, **options):
    """Each of `calls` is a tuple of arguments. Returns the profile of the last forward call."""
    subject = compiled(fn, **options)
    tolerance = {"rtol": rtol, "atol": atol}
    steps = [(call, contextlib.nullcontext) for call in calls]
    if any(x.requires_grad for x in tensors(calls)):
        # The first step compiles the backward. Two more take the shortcut, and two more do not.
        steps += [(calls[-1], contextlib.nullcontext), (calls[-1], _through_wrappers)] * 2
    for call, way in steps:
        eager_args, args = duplicate(call), duplicate(call)
        want = fn(*eager_args)
        with way(), crossfuse.profile() as profile:
            got = subject(*args)
        gradients = _gradients(got, args), _gradients(want, eager_args)
        problems = [
            *_differences("output", got, want, exact, tolerance),
            *_differences("input", args, eager_args, exact, tolerance),
            *_differences("gradient", *gradients, exact, tolerance),
        ]
        assert not problems, "\n".join(problems)
        assert _sharing(got, args) == _sharing(want, eager_args)
    return profile


def agree(scenario, *, rtol=None, atol=None, **options):
    """Checks what `scenario(wrap)` returns, where `wrap` compiles a function or leaves it eager."""
    results = []
    for wrap in (lambda fn: fn, lambda fn: compiled(fn, **options)):
        torch.manual_seed(0)
        results.append(scenario(wrap))
    torch.testing.assert_close(results[1], results[0], rtol=rtol, atol=atol, equal_nan=True)


def check_each(table, *calls, **options):
    """Checks a dict of functions of the same arguments as one graph, which is much quicker."""
    return check(lambda *args: {name: fn(*args) for name, fn in table.items()}, *calls, **options)


def expressions(parameters, text):
    """A table for check_each, from Python expressions that are separated by ; or by lines."""
    scope = {"torch": torch, "F": torch.nn.functional, "aten": torch.ops.aten, "math": math}
    sources = filter(None, map(str.strip, text.replace("\n", ";").split(";")))
    return {source: eval(f"lambda {parameters}: {source}", scope) for source in sources}
