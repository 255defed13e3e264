"""What is private to PyTorch and only its caches need. The rest is in ../torch_internals.py.

No name here is looked up unless `is_supported()`, except for the two classes that AOTAutograd asks
every compiler for.
"""

from __future__ import annotations

import contextlib
import functools
import pkgutil
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import sympy
import torch
from torch._functorch import config
from torch._functorch.aot_autograd import SerializableAOTDispatchCompiler
from torch._inductor.output_code import OutputCode
from torch.fx import Graph, GraphModule

# The releases whose cache has been read, for what its key leaves out, and tested.
TESTED_VERSIONS = ("2.16",)

_NAMES = {
    "torch._dynamo.aot_compile_types": "SerializableCallable",
    "torch._dynamo.precompile_context": "BackendCacheArtifact PrecompileContext",
    "torch._dynamo.source": "ConstantSource",
    "torch._functorch._aot_autograd.aot_autograd_result": "deserialize_bundled_cache_entry",
    "torch._functorch._aot_autograd.autograd_cache": "BypassAOTAutogradCache",
    "torch._ops": "HigherOrderOperator OpOverloadPacket",
    "torch._subclasses.fake_tensor": "FakeTensor FakeTensorMode",
}
PATHS = {x: f"{home}.{x}" for home, names in _NAMES.items() for x in names.split()}
__all__ = ["OutputCode", "SerializableAOTDispatchCompiler"]


def __getattr__(name: str) -> Any:
    if name not in PATHS:
        raise AttributeError(name)
    globals()[name] = found = pkgutil.resolve_name(PATHS[name])
    return found


def is_supported() -> bool:
    return ".".join(torch.__version__.split(".")[:2]) in TESTED_VERSIONS


# The settings.


def is_enabled() -> bool:
    wanted = config.enable_autograd_cache or config.enable_remote_autograd_cache
    return bool(wanted) and not torch.compiler.config.force_disable_caches


def is_aot_compiling() -> bool:
    return bool(config.force_autograd_cache and config.bypass_autograd_cache_key)


def precompile_key(module: GraphModule) -> str | None:
    """Set if Dynamo will save its own work on this graph, and wants the backend's beside it."""
    return getattr(module, "_backend_id", None)


@functools.cache
def _key_without_inductor() -> dict[str, Any]:
    """What to replace in PyTorch's module, so that its key describes tracing alone.

    To describe Inductor too, it would import every code generator, and read all of PyTorch's and
    Triton's source. That takes seconds, which is longer than most graphs take to trace.
    """
    from torch._functorch._aot_autograd import autograd_cache

    class Details(autograd_cache.AOTAutogradCacheDetails):  # type: ignore[misc]
        def _init_fx_graph_hash_details(self, module: Any, examples: Any, _: Any) -> None:
            for part in list(module.modules())[1:]:  # The outermost has been checked.
                autograd_cache.check_cacheable(part)
            self.gm, self.example_inputs = module, examples
            self.tag = torch.compiler.config.cache_key_tag
            self.release = str(torch.__version__), torch.version.git_version, sys.version_info[:2]
            self.partitioners_options = torch._inductor.config.post_grad_fusion_options

        def __reduce__(self) -> Any:
            return dict, (vars(self),)

    return {"AOTAutogradCacheDetails": Details, "has_triton_package": lambda: False}


@contextlib.contextmanager
def caching_under(tag: str | None) -> Iterator[None]:
    """A context in which AOTAutograd's key includes `tag`, or in which it has no cache."""
    if tag is None:
        with config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False):
            yield
        return
    # An entry is written once there is a backward, which must be while these still hold.
    settings = {"bundled_autograd_cache": True, "force_non_lazy_backward_lowering": True}
    users = torch.compiler.config.cache_key_tag
    with (
        config.patch(settings),
        torch.compiler.config.patch(cache_key_tag=f"{users} {tag}"),
        # Dynamo compiles one graph at a time.
        mock.patch.multiple(
            "torch._functorch._aot_autograd.autograd_cache", **_key_without_inductor()
        ),
    ):
        yield


def tracing_flags() -> list[Any]:
    """Those that choose a type, a layout or the ops of a composite, and are not yet in the key."""
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    return [
        torch.get_default_dtype(),
        torch.get_default_device(),
        torch.cuda.current_device() if torch.cuda.is_initialized() else None,
        torch.is_deterministic_algorithms_warn_only_enabled(),
        torch.utils.deterministic.fill_uninitialized_memory,
        cuda.matmul.fp32_precision,
        cuda.matmul.allow_fp16_reduced_precision_reduction,
        cuda.matmul.allow_bf16_reduced_precision_reduction,
        cuda.flash_sdp_enabled(),
        cuda.mem_efficient_sdp_enabled(),
        cuda.math_sdp_enabled(),
        cuda.cudnn_sdp_enabled(),
        cuda.fp16_bf16_reduction_math_sdp_allowed(),
        torch._C._get_overrideable_sdp_enabled(),
        torch._C._get_sdp_priority_order(),
        torch._C._get_nnpack_enabled(),
        torch._C._is_view_replay_enabled(),
        (cudnn.enabled, cudnn.deterministic, cudnn.benchmark, cudnn.conv.fp32_precision),
        torch.backends.mkldnn.enabled,
        torch.backends.mkldnn.matmul.fp32_precision,
        torch.backends.cpu.get_cpu_capability(),
        torch.backends.opt_einsum.enabled and torch.backends.opt_einsum.strategy,
        torch.is_inference_mode_enabled(),
        torch.is_anomaly_enabled(),
        torch.is_autocast_cache_enabled(),
        torch.fx.experimental._config.save_config_portable(),
    ]


def has_unkeyed_context() -> bool:
    """Whether tracing runs code that PyTorch's key knows nothing of."""
    return bool(
        torch._C._are_functorch_transforms_active()
        or torch._C._autograd._top_saved_tensors_default_hooks(True)
        or torch._dynamo.compiled_autograd.in_compiled_autograd_region
    )


# Guards.


def symbol_ranges() -> list[Any]:
    """What Dynamo has assumed of each symbol so far. Tracing relies on it, and adds no guard."""
    sizes = torch._guards.TracingContext.get().fake_mode.shape_env
    if sizes is None:
        return []
    facts = [*sizes.var_to_range.items(), *sizes.replacements.items(), sizes.settings]
    facts += sizes.var_to_hint_override.items()
    return [*map(str, facts), *(str(guard.expr) for guard in sizes.guards)]


def watch_guards(module: GraphModule) -> Callable[[], str | None]:
    """Gives a function that names a guard which tracing has since added, and a hit would not add.

    An entry keeps only those on the integers among the graph's arguments.
    """
    context = torch._guards.TracingContext.get()
    sizes, on_inputs = context.fake_mode.shape_env, context.guards_context.aotautograd_guards
    before, before_on_inputs = len(sizes.guards) if sizes else 0, len(on_inputs)
    arguments = [x.meta.get("example_value") for x in module.graph.find_nodes(op="placeholder")]
    integers = [x for x in arguments if isinstance(x, torch.SymInt) and x.node.hint is not None]

    def lost_guard() -> str | None:
        if len(on_inputs) > before_on_inputs:
            return "how its inputs share memory"
        kept = {x.node.expr for x in integers}
        for guard in sizes.guards[before:] if sizes else ():
            is_implied = guard.expr.free_symbols <= {x.node._expr for x in integers} and (
                sizes.replace(guard.expr) is sympy.true
            )
            if not (guard.expr.free_symbols <= kept or is_implied):
                return str(guard.expr)
        return None

    return lost_guard


# Traced values.


def describe_number(number: Any) -> tuple[Any, ...]:
    """Its class, its type, its formula and its traced value."""
    return type(number), number.node.pytype, number.node.expr, number.node.hint


def describe_symbols(number: Any) -> dict[sympy.Symbol, tuple[Any, ...]]:
    """For each of its symbols, the range and the traced value."""
    sizes = number.node.shape_env
    return {
        symbol: (sizes.var_to_range[symbol], sizes.backed_var_to_val.get(symbol))
        for symbol in number.node.expr.free_symbols
    }


class Values:
    """Makes fake tensors and symbolic numbers that belong together, and to nothing else."""

    def __init__(self) -> None:
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        self._sizes = ShapeEnv()
        self._mode = __getattr__("FakeTensorMode")(
            shape_env=self._sizes, allow_non_fake_inputs=True
        )
        self._fake = functools.partial(__getattr__("FakeTensor"), self._mode)

    def number(self, description: Sequence[Any], symbols: dict[sympy.Symbol, Any]) -> Any:
        from torch.fx.experimental.sym_node import SymNode

        sizes = self._sizes
        for symbol, (bounds, traced) in symbols.items():
            sizes.var_to_range[symbol] = bounds
            if traced is not None:
                sizes.backed_var_to_val[symbol] = traced
                sizes.var_to_sources[symbol] = [__getattr__("ConstantSource")(symbol.name)]
        kind, plain_type, formula, hint = description
        return kind(SymNode(formula, sizes, plain_type, hint))

    def tensor(self, meta: torch.Tensor, device: torch.device, conj: bool, neg: bool) -> Any:
        fake = self._fake(meta, device)
        if conj or neg:
            torch._C._set_conj(fake, conj)
            torch._C._set_neg(fake, neg)
        return fake


@contextlib.contextmanager
def outside_modes() -> Iterator[None]:
    """A context in which no mode sees an op, and Python's kernels do not stand in for C++'s."""
    from torch._dispatch.python import no_python_dispatcher
    from torch.utils._python_dispatch import _disable_current_modes

    with _disable_current_modes(), torch._C.DisableTorchFunction(), no_python_dispatcher():
        yield


def module_of(attributes: dict[str, Any], graph: Graph) -> GraphModule:
    """Its Python code is generated only if it is ever run."""
    return torch.fx._lazy_graph_module._LazyGraphModule(attributes, graph)


def operator_path(op: Any) -> str:
    """Below `torch.ops`."""
    if isinstance(op, torch._ops.HigherOrderOperator):
        return f"{op.namespace}.{op.name()}"
    return str(op)


def namespace_of(target: Any) -> str | None:
    """Of an operator, or of a packet of them."""
    if isinstance(target, torch._ops.OpOverloadPacket):
        return str(target._qualified_op_name.partition("::")[0])
    return target.namespace if isinstance(target, torch._ops.OpOverload) else None
