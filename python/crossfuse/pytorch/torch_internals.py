"""Everything private to PyTorch that Crossfuse uses: names, attributes and metadata.

No other module may touch such a thing, but for its namesakes in cache/ and inspection/, so a new
release of PyTorch is dealt with in these three.
"""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import functools
import operator
import pkgutil
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

import sympy
import torch
from torch._functorch._aot_autograd import descriptors as aot
from torch.autograd import forward_ad
from torch.fx import Graph, Node

# The releases on which the tests of shortcuts, gradients and memory pass. Others get no shortcuts.
TESTED_VERSIONS = "2.11", "2.16"

# For each module or class, the names that this module passes on, less any leading underscore. Each
# is imported when it is first used, since Dynamo and Inductor take seconds to load.
_NAMES = {
    "torch": """_add_batch_dim _remove_batch_dim _foreach_add_ _foreach_addcmul_ _foreach_sub
        _foreach_sub_ _sym_sqrt""",
    "torch.Tensor": "_is_view",
    "torch._C": """DispatchKey _DisableAutocast _are_functorch_transforms_active _has_storage
        _current_autograd_node _current_graph_task_id _is_any_autocast_enabled
        _get_deterministic_algorithms _increment_version""",
    "torch._C._FunctionBase": "maybe_clear_saved_tensors",
    "torch._C._autograd": "_top_saved_tensors_default_hooks",
    "torch._C._dynamo.eval_frame": "set_eval_frame",
    "torch._C._functorch": "is_legacy_batchedtensor peek_interpreter_stack",
    "torch._decomp": "decomposition_table get_decompositions",
    "torch._decomp.decompositions": "upsample_compute_output_size",
    "torch._dispatch.python": "no_python_dispatcher",
    "torch._dynamo._trace_wrapped_higher_order_op": "TransformGetItemToIndex",
    "torch._dynamo.backends.common": "aot_autograd",
    "torch._dynamo.eval_frame": "skip_code",
    "torch._dynamo.exc": "TorchDynamoException",
    "torch._functorch.partitioners": "min_cut_rematerialization_partition must_recompute",
    "torch._higher_order_ops.flex_attention": "flex_attention",
    "torch._higher_order_ops.out_dtype": "out_dtype",
    "torch._inductor.compile_fx": "cudagraphify",
    "torch._inductor.cudagraph_trees": "get_manager",
    "torch._inductor.cudagraph_utils": "get_placeholder_info",
    "torch._inductor.inductor_prims": "fma",
    "torch._inductor.utils": "get_first_incompatible_cudagraph_node",
    "torch._ops": "OpOverload",
    "torch._prims_common": """ELEMENTWISE_TYPE_PROMOTION_KIND elementwise_dtypes
        get_computation_dtype is_contiguous_or_false suggest_memory_format""",
    "torch._subclasses.fake_tensor": "unset_fake_temporarily",
    "torch._subclasses.functional_tensor": "FunctionalTensor",
    "torch.fx._lazy_graph_module._LazyGraphModule": "force_recompile",
    "torch.utils._python_dispatch": """TorchDispatchMode _disable_current_modes
        is_traceable_wrapper_subclass""",
    "torch.utils._pytree": "tree_leaves tree_map tree_map_only",
    "torch.utils._sympy": "functions",
}
PATHS = {x.lstrip("_"): f"{home}.{x}" for home, names in _NAMES.items() for x in names.split()}
_FOR_SHORTCUTS = """DisableAutocast are_functorch_transforms_active is_any_autocast_enabled is_view
    maybe_clear_saved_tensors peek_interpreter_stack top_saved_tensors_default_hooks
    get_deterministic_algorithms increment_version set_eval_frame skip_code""".split()


def __getattr__(name: str) -> Any:
    if name not in PATHS:
        raise AttributeError(name)
    globals()[name] = found = pkgutil.resolve_name(PATHS[name])
    return found


def _optional(path: str) -> Any:
    """Something that only saves time or memory, or None if this PyTorch lacks it."""
    with contextlib.suppress(AttributeError):
        return operator.attrgetter(path.removeprefix("torch."))(torch)
    return None


# Tensors and devices.

base_of = operator.attrgetter("_base")
version_of = operator.attrgetter("_version")
forward_ad_level = functools.partial(getattr, forward_ad, "_current_level")  # -1 if there is none.
# PyTorch's own generated code calls these. They skip the dispatcher, which halves their cost.
reinterpret_tensor = _optional("torch._C._dynamo.guards._reinterpret_tensor")
cuda_stream = _optional("torch._C._cuda_getCurrentRawStream")
_storage_users = _optional("torch._C._storage_Use_Count")
_tensor_users = _optional("torch.Tensor._use_count")
# While one of these answers true, an op is watched by a mode, or may warn or fill its results.
_observers = [
    _optional(f"torch._C._{name}")
    for name in (
        "len_torch_dispatch_stack",
        "is_torch_function_mode_enabled",
        "get_deterministic_algorithms",
    )
]
observers = _observers if all(_observers) else []
# The dictionary and the key of a flag that is True while PyTorch's profiler is on.
profiler_flag = vars(torch.autograd.profiler), "_is_profiler_enabled"


def lowers_float32_products() -> bool:
    """Whether PyTorch's flags make the CPU's library multiply float32 in a narrower type."""
    precision = _optional("torch.backends.mkldnn.matmul.fp32_precision")
    if not torch.backends.mkldnn.is_available() or not torch.backends.mkldnn.enabled:
        return False
    if precision == "tf32":  # Only this unit has it, and elsewhere the flag changes nothing.
        has_unit = _optional("torch.cpu._is_amx_fp16_supported")
        return has_unit is None or bool(has_unit())
    return bool(precision == "bf16")


def cuda_allows_tf32() -> bool:
    """Whether PyTorch's flags allow TF32 in both matmul and convolution, which kernels mix."""
    flags = ("cuda.matmul", "cudnn.conv")
    return all(_optional(f"torch.backends.{flag}.fp32_precision") == "tf32" for flag in flags)


def quick_allocator(device_type: str) -> tuple[Any, Any]:
    """Functions that allocate on the current device and that give its index. Either may be None."""
    allocate = _optional(f"torch._C._dynamo.guards._empty_strided_{device_type}")
    return allocate, _optional(f"torch._C._{device_type}_getDevice")


def npu_stream(index: int) -> Any:
    """Asking for it also drains torch_npu's own queue of ops into the stream."""
    return sys.modules["torch_npu"]._C._npu_getCurrentRawStream(index)


def storage_id(x: torch.Tensor) -> int:
    return int(x.untyped_storage()._cdata)


def is_sole_owner(x: torch.Tensor) -> bool:
    """Whether PyTorch allocated x's memory, and holds no other reference to it or to x."""
    if not _tensor_users or not _storage_users or _tensor_users(x) != 1:
        return False
    storage = x.untyped_storage()  # It is itself the second user.
    return bool(_storage_users(storage._cdata) == 2 and storage.resizable())


def reset_cuda_graphs() -> None:
    if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
        trees.reset_cudagraph_trees()


# Symbolic numbers.


def formula(size: int | torch.SymInt | torch.SymBool) -> sympy.Expr:
    return size.node.expr if isinstance(size, torch.SymInt | torch.SymBool) else sympy.Integer(size)


def traced_value(number: Any) -> Any:
    """A symbolic number's value in the traced call, or None if that depends on data."""
    return number.node.hint


def value_range(size: torch.SymInt) -> tuple[sympy.Expr, sympy.Expr]:
    bounds = size.node.shape_env.bound_sympy(formula(size))
    return bounds.lower, bounds.upper


def assumptions(program: Any, examples: Iterable[torch.Tensor]) -> list[sympy.Basic]:
    """What must hold of an exported program's sizes, after all that has been traced with them."""
    sizes = next(iter(examples)).fake_mode.shape_env
    if program.range_constraints and getattr(program, "_guards_code", None):
        # A program that was read from a file has its guards only as code, which adds them again.
        unlifted = program.module()
        if check := getattr(unlifted, "_guards_fn", None):
            check(*(x.meta.get("val") for x in unlifted.graph.find_nodes(op="placeholder")))
    deferred = sizes.deferred_runtime_asserts.get(None, [])
    found = [sizes.replace(guard.expr) for guard in (*sizes.guards, *deferred)]
    for size, bounds in program.range_constraints.items():
        found += [sizes.replace(size) >= bounds.lower] if bounds.lower > 2 else []
        found += [sizes.replace(size) <= bounds.upper] if bounds.upper.is_Integer else []
    return list(dict.fromkeys(found))


# Fake tensors.


def trace_inference(module: Any, examples: list[torch.Tensor], decompositions: Any) -> Any:
    """The functional ATen graph of a module that takes these fake tensors and has none itself."""
    from torch._functorch.aot_autograd import aot_module_simplified
    from torch._guards import TracingContext, tracing

    graphs = []

    def keep(graph: Any, _: Any) -> Any:
        graphs.append(graph)
        return mark_boxed(lambda _: None)

    with tracing(TracingContext(examples[0].fake_mode)):
        aot_module_simplified(
            module,
            examples,
            keep,
            decompositions=decompositions,
            keep_inference_input_mutations=True,
        )
    return graphs[0]


@contextlib.contextmanager
def _tracing(mode: Any) -> Iterator[None]:
    """It may be entered during a call, where the user's own modes must not see the fakes."""
    from torch._dispatch.python import enable_python_dispatcher
    from torch.utils._python_dispatch import _disable_current_modes

    with (
        _disable_current_modes(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableAutocast(),
        mode,
        enable_python_dispatcher(),
        torch.no_grad(),
    ):
        yield


@contextlib.contextmanager
def running_for_real() -> Iterator[None]:
    """A context in which plain ops run on real tensors, though a graph is being compiled."""
    from torch._dispatch.python import no_python_dispatcher
    from torch._subclasses.fake_tensor import unset_fake_temporarily

    with (
        unset_fake_temporarily(),
        no_python_dispatcher(),
        torch._C._DisableAutocast(),
        torch.no_grad(),
    ):
        yield


def tracing_like(fake: torch.Tensor) -> Any:
    """A context in which ops make fake tensors that go with this one."""
    return _tracing(fake.fake_mode)


@contextlib.contextmanager
def tracing_with_symbol(example: int) -> Iterator[torch.SymInt]:
    """A context in which ops make fake tensors, with a size of its own that is at least 2."""
    from torch._dynamo.source import ConstantSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

    sizes = ShapeEnv()
    symbol = sizes.create_symbol(example, ConstantSource("size"), DimDynamic.DYNAMIC)
    with _tracing(torch._subclasses.FakeTensorMode(shape_env=sizes)):
        yield sizes.create_symintnode(symbol, hint=example)


# Operators.

schema_of = operator.attrgetter("_schema")
python_kernels = operator.attrgetter("py_kernels")  # Those of Python's dispatcher, by key.
without_wrapper = operator.attrgetter("_op")  # The op's function in C++.


def is_foreach(op: Any) -> bool:
    """No tag says so, and PyTorch too goes by the name."""
    return bool(op._schema.name.startswith("aten::_foreach_"))


def set_python_kernels(op: Any, kernels: dict[Any, Any]) -> None:
    op.py_kernels.clear()
    op.py_kernels.update(kernels)
    op._dispatch_cache.clear()


# What Dynamo, AOTAutograd and the partitioner note on a graph's nodes.


# Those that are read after partitioning, here or by CUDA graph trees, and so are cached.
_KEPT_NOTES = """val stack_trace original_aten unbacked_bindings desc seq_nr is_gradient_acc
    is_static_input""".split()


def _note(key: str) -> Callable[[Node], Any]:
    return lambda node: node.meta.get(key)


example_value = _note("example_value")  # In Dynamo's graph, the node's traced value.
original_op = _note("original_aten")  # The op that the node is a piece of.
checkpoint_policy = _note("recompute")
_description = _note("desc")  # What an argument is, or for the output what each result is.
_side = _note("partitioner_tag")


_PLUMBING = "_modules", "_parameters", "_buffers"
_STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
# A key, an index, getattr's second argument, or an attribute, which may have any character.
_PATH_PART = re.compile(
    rf"\[({_STRING}|\d+)\]|, ({_STRING})\)|\.(.+?)(?=\.|\[['\"]|\[\d+\]|, ['\"]|$)"
)


def module_of(node: Node) -> tuple[str, str]:
    """The path and the type of the innermost module that it, or its forward's node, ran in.

    The path begins with a variable of the compiled frame, or with "self" for the compiled module.
    """
    source, kind = _innermost_module(node)
    return path_of(source), kind


def _innermost_module(node: Node) -> tuple[str, str]:
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    source, kind = next(reversed(stack.values())) if stack else ("", "")
    return source, getattr(kind, "__name__", str(kind))


@functools.lru_cache(1024)
def path_of(source: str) -> str:
    """From Dynamo's account of a place, such as getattr(L['self'], 'a b').layers.0."""
    parts = []
    for key, name, attribute in _PATH_PART.findall(source):
        with contextlib.suppress(SyntaxError, ValueError):
            parts.append(attribute or str(ast.literal_eval(key or name)))
    for wrapped in ["fn"], ["args", "0"]:  # The module, in the frame of a wrapper of `forward`.
        if parts[: len(wrapped)] == wrapped and parts != ["args", "0"]:
            parts = ["self", *parts[len(wrapped) :]]
    return ".".join(x for x in parts if x not in _PLUMBING)


def kept_notes(node: Node) -> dict[str, Any]:
    notes = {key: node.meta[key] for key in _KEPT_NOTES if key in node.meta}
    return notes | {"nn_module_stack": {"": _innermost_module(node)}}  # A class may not pickle.


def is_buffer(argument: Node) -> bool:
    """Whether Dynamo found this argument of its graph among a module's buffers."""
    source = getattr(argument.meta.get("grapharg"), "source", None)
    return getattr(getattr(source, "base", None), "member", None) == "_buffers"


def dynamo_position(argument: Node) -> int | None:
    """Of the argument of Dynamo's graph that this one is, or is a part of if that is a subclass."""
    description = _description(argument)
    while isinstance(description, aot.SubclassGetAttrAOTInput):
        description = description.base
    return description.idx if isinstance(description, aot.PlainAOTInput) else None


def autograd_node_id(node: Node) -> Any:
    """Which of eager's backward functions it is a piece of. The sums between those have none."""
    return None if node.meta.get("is_gradient_acc") else node.meta.get("seq_nr")


def set_checkpoint_policy(node: Node, policy: Any) -> None:
    node.meta["recompute"] = policy


def annotate(node: Node, name: str) -> None:
    """Tracing gives the name to each op that a node of Dynamo's, or its gradient, becomes."""
    node.meta["custom"] = node.meta.get("custom", {}) | {name: True}


def is_annotated(node: Node, name: str) -> bool:
    return name in node.meta.get("custom", {})


def is_in_backward(node: Node) -> bool:
    return _side(node) in ("is_backward", "must_be_in_backward")


def set_side(node: Node, *, backward: bool) -> None:
    node.meta["partitioner_tag"] = "is_backward" if backward else "is_forward"


def is_pinned_to_forward(node: Node) -> bool:
    return bool(_side(node) == "must_be_in_forward")


def pin_to_forward(node: Node) -> None:
    node.meta.pop("recompute", None)
    node.meta["partitioner_tag"] = "must_be_in_forward"


def has_memory_budget(graph: Graph) -> bool:
    regional = any(
        "memory_budget" in str([*x.meta, *x.meta.get("custom", ())]) for x in graph.nodes
    )
    return regional or bool(torch._functorch.config.activation_memory_budget < 1)


def dense_tangents() -> Any:
    """A context in which AOTAutograd does not give each gradient its result's strides."""
    return torch._functorch.config.patch(guess_tangent_strides_as_outputs=False)


def in_compiled_autograd() -> bool:
    return bool(torch._dynamo.compiled_autograd.in_compiled_autograd_region)


def mark_boxed(function: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    # On the instance, since AOTAutograd's wrappers copy that dictionary and not the class's.
    vars(function)["_boxed_call"] = True
    return function


def is_tangent(argument: Node) -> bool:
    """Whether it is the gradient of one of the forward's results, or a part of a subclass's."""
    description = _description(argument)
    while hasattr(description, "base"):
        description = description.base
    return isinstance(description, aot.TangentAOTInput)


def is_static_in_backward(argument: Node) -> bool:
    """Whether it is a saved tensor that keeps its address from step to step."""
    drawn = aot.PhiloxBackwardSeedAOTInput | aot.PhiloxBackwardBaseOffsetAOTInput
    fresh = is_tangent(argument) or isinstance(_description(argument), drawn)
    is_tensor = isinstance(argument.meta.get("val"), torch.Tensor)
    return is_tensor and not fresh and bool(argument.meta.get("is_static_input", True))


def mark_not_static(argument: Node) -> None:
    argument.meta["is_static_input"] = False


def tangents(forward: Graph, backward: Graph) -> dict[int, Node]:
    """By the positions of the forward's results, the backward's arguments for their gradients."""
    results = list(_description(forward.output_node()))
    return {
        results.index(description.output): node
        for node in backward.find_nodes(op="placeholder")
        if isinstance(description := _description(node), aot.TangentAOTInput)
        and description.output in results
    }


def returned_updates(graph: Graph) -> Iterable[tuple[Node, Node]]:
    """Each input that AOTAutograd's wrappers change after the graph, with its new value."""
    output = graph.output_node()
    arguments = {_description(node): node for node in graph.find_nodes(op="placeholder")}
    for description, result in zip(_description(output) or (), output.args[0], strict=False):
        if isinstance(description, aot.InputMutationAOTOutput):
            yield arguments.get(description.mutated_input), result


def has_merged_inputs(graph: Graph) -> bool:
    """Whether inputs overlapped when traced, so that the graph takes one base for them all."""
    merged = aot.ViewBaseAOTInput | aot.SyntheticBaseAOTInput
    return any(isinstance(_description(x), merged) for x in graph.find_nodes(op="placeholder"))


def user_result(graph: Graph, position: int) -> Node:
    """The node for the result that has this position among those of Dynamo's graph."""
    output = graph.output_node()
    return output.args[0][_description(output).index(aot.PlainAOTOutput(position))]


def insert_saved(forward: Graph, position: int, node: Node) -> None:
    """Makes the node the first of the saved values, which begin at this position of the output."""
    output = forward.output_node()
    results, descriptions = list(output.args[0]), list(_description(output))
    descriptions.insert(position, aot.SavedForBackwardsAOTOutput(len(results) - position))
    results.insert(position, node)
    output.args, output.meta["desc"] = (tuple(results),), descriptions


# AOTAutograd's metadata, which tells its wrappers what to do around each call of a graph.

# The fields of each record that the shortcuts in run/direct.py act on, or that give the wrappers no
# work. Any other field that is set may stand for work which a shortcut would skip.
_ALLOWED_FIELDS = {
    "ViewAndMutationMeta": """input_info output_info keep_input_mutations deterministic is_train
        num_outputs num_outputs_non_aliased num_forward num_forward_returns output_types
        unsafe_view_out_indices num_unsafe_view_outputs
        mutated_graph_handled_indices num_mutated_graph_handled_indices
        mutated_graph_handled_indices_seen_by_autograd
        num_mutated_graph_handled_indices_seen_by_autograd
        traced_tangents traced_tangents_descs traced_tangent_metas tangent_source_stack_traces
        subclass_inp_meta subclass_fw_graph_out_meta subclass_tangent_meta
        num_symints_saved_for_bw num_tensors_saved_with_no_vc_check num_opaque_objects_saved_for_bw
        saved_tensor_is_graph_input bw_donated_idxs disable_saved_tensors_hooks
        mutated_inp_stream_indices static_input_indices compile_id_str""",
    "InputAliasInfo": """is_leaf requires_grad keep_input_mutations mutation_type mutates_data
        mutations_hidden_from_autograd mutations_under_no_grad_or_inference_mode""",
    "OutputAliasInfo": "output_type raw_type requires_grad requires_grad_for_backward",
}


def _sets_only_allowed_fields(record: Any) -> bool:
    """A field is set if it differs from its default or, having none, is not empty."""
    allowed = _ALLOWED_FIELDS.get(type(record).__name__, "").split()
    defaults = {field.name: field.default for field in dataclasses.fields(record)}

    def is_set(name: str, value: Any) -> bool:
        if (default := defaults.get(name, dataclasses.MISSING)) is not dataclasses.MISSING:
            return value is not default
        return bool(value) if isinstance(value, int | Collection | None) else True

    return not any(is_set(*field) for field in vars(record).items() if field[0] not in allowed)


def has_shortcuts() -> bool:
    """Whether this PyTorch has been tested, and has the names that only the shortcuts need."""
    is_tested = ".".join(torch.__version__.split(".")[:2]) in TESTED_VERSIONS
    return is_tested and all(_optional(PATHS[name]) for name in _FOR_SHORTCUTS)


def replace_backward(function: Any, apply: Callable[..., Any]) -> None:
    """Makes the engine call `apply(ctx, *gradients)` for the nodes of an autograd function."""
    __getattr__("skip_code")(apply.__code__)  # Dynamo never compiles its frame.
    function._backward_cls.apply = apply


class PlainSignature(NamedTuple):
    """A graph that takes Dynamo's arguments, and returns its results and then the saved tensors."""

    results: int  # How many there are. The other fields hold positions.
    views: list[int]  # The results that are views of memory which nothing else can see.
    constants: list[int]  # The results that are tensors and get no gradient.
    mutated: list[int]  # The arguments whose versions must advance.
    differentiable: list[int]  # The arguments that get a gradient.


class Metadata:
    """Of the forward or inference graph that AOTAutograd is asking to have compiled."""

    def __init__(self, graph: Graph) -> None:
        context = torch._guards.TracingContext.get()
        fields = context.fw_metadata
        self._graph, self._fields, self._fakes_first_call = graph, fields, context.fakify_first_call
        # The following are positions among the graph's arguments.
        self.static_inputs = list(fields.static_input_indices)
        self.viewed_inputs = {
            x.base_idx + len(fields.tokens)
            for x in fields.output_info
            if x.output_type.name == "alias_of_input"
        }
        self.tracked_updates = {  # The wrappers write to these in autograd's sight.
            i
            for i in fields.mutated_inp_runtime_indices
            if fields.input_info[i].requires_grad and not fields.input_info[i].is_leaf
        }
        self.returns_aliases = bool(fields.num_outputs_aliased)
        self.has_effects = bool(fields.tokens)

    def take_donations(self) -> list[int]:
        """The backward's arguments that are for it alone.

        Each call sees for itself what else holds them, so PyTorch need not refuse `retain_graph`.
        """
        donated, self._fields.bw_donated_idxs = self._fields.bw_donated_idxs or [], []
        return donated

    def plain_signature(self, argument_count: int) -> PlainSignature | None:
        """None unless the wrappers would do no more for this graph than a shortcut does."""
        fields, output = self._fields, self._graph.output_node()
        inputs, results = fields.input_info, fields.output_info
        described = [*map(_description, self._graph.find_nodes(op="placeholder"))]
        described += _description(output)[: len(results)]
        plain = [*map(aot.PlainAOTInput, range(argument_count))]
        plain += map(aot.PlainAOTOutput, range(len(results)))
        saved = zip(output.args[0], _description(output), strict=False)
        if (
            described != plain  # Some were added, dropped, merged or taken out of a subclass.
            or not all(map(_sets_only_allowed_fields, [fields, *inputs, *results]))
            or not all(_is_saved_tensor(*x) for x in list(saved)[len(results) :])
            or self._fakes_first_call  # DDP makes it with fake tensors, and a wrapper answers.
        ):
            return None
        return PlainSignature(
            results=len(results),
            views=fields.unsafe_view_out_indices,
            constants=[
                i
                for i, x in enumerate(results)
                if issubclass(x.raw_type, torch.Tensor) and not x.requires_grad
            ],
            mutated=fields.mutated_graph_handled_indices_seen_by_autograd,
            differentiable=[i for i, x in enumerate(inputs) if x.requires_grad],
        )


def _is_saved_tensor(node: Node, description: Any) -> bool:
    is_saved = type(description) is aot.SavedForBackwardsAOTOutput
    return is_saved and isinstance(node.meta.get("val"), torch.Tensor)
