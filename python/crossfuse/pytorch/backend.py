"""The entry point that `torch.compile(backend="crossfuse")` loads."""

from __future__ import annotations

import functools
import logging
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from crossfuse import _native
from crossfuse.errors import UnsupportedError
from crossfuse.pytorch import torch_internals as internals
from crossfuse.pytorch.cache import key, stored
from crossfuse.pytorch.cache import torch_internals as caches
from crossfuse.pytorch.cache.snapshot import Snapshot
from crossfuse.pytorch.cache.stored import Findings, StoredGraph
from crossfuse.pytorch.chunks.rewrite import chunk_losses
from crossfuse.pytorch.compilation import Compilation, Request
from crossfuse.pytorch.graphs import Untranslatable
from crossfuse.pytorch.operators import aten
from crossfuse.pytorch.options import Options
from crossfuse.pytorch.run import backward
from crossfuse.pytorch.run.entry import Entry, WholeGraph
from crossfuse.pytorch.run.target import products_of
from crossfuse.pytorch.trace import (
    anchor,
    dynamo_splits,
    factors,
    flex_attention,
    gpu_attention,
    mutations,
)
from crossfuse.pytorch.trace.decompositions.composites import overriding_composites
from crossfuse.pytorch.trace.decompositions.table import Table, decompositions
from crossfuse.pytorch.trace.partition import partition
from crossfuse.pytorch.trace.watch import Watch

log = logging.getLogger("crossfuse")
Function = Callable[..., Any]


def crossfuse(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    name: str | None = None,
) -> Function:
    """Compiles a graph of Dynamo's. `name` labels it for PyTorch's own tools."""
    settings = Options.parse(options, mode)
    dynamo_splits.rejoin(module.graph)
    factors.pass_as_tensors(module.graph)
    flex_attention.inline(module)
    gpu_attention.replace(module, settings)
    anchored = anchor.add(module.graph, example_inputs)
    module.recompile()
    whole = WholeGraph(module, settings.strict)
    entry, request = Entry(whole, anchored), Request.of(module, example_inputs, settings)
    precompile_key = caches.precompile_key(module) if caches.is_supported() else None
    traced: Function | str  # In AOTAutograd's wrappers, or else why not.
    try:
        tracing = _Tracing(Compilation(entry, request), request, anchored, example_inputs)
        with _native.Progress(f"tracing a graph of {len(module.graph.nodes)} nodes"):
            traced = tracing.run(module, example_inputs, must_save=precompile_key is not None)
    except Untranslatable as problem:
        entry.compiled = whole.always(traced := str(problem))
    if precompile_key is None:
        return entry.function()
    return _precompiled(precompile_key, entry, module, request, traced)


def _reset() -> None:
    internals.reset_cuda_graphs()
    _native.release_spare_arenas()


vars(crossfuse)["reset"] = _reset  # torch.compiler.reset() calls it.


def _precompiled(
    name: str, entry: Entry, module: GraphModule, request: Request, traced: Function | str
) -> Function:
    """Offers all that `_rebuild` needs to whichever of Dynamo's own caches has asked."""
    from crossfuse.pytorch.cache import precompiled

    eager, rebuild = Snapshot(module, traced=False), None
    if isinstance(traced, str):
        saved = None if eager.problem else traced
    else:
        saved = stored.entry_behind(traced)
    if saved:
        rebuild = functools.partial(_rebuild, eager, entry.anchor, request, saved)
    if not caches.is_aot_compiling():
        precompiled.record(name, rebuild)
        return entry.function()
    if not rebuild:
        cause = eager.problem or "PyTorch's caches are turned off"
        raise UnsupportedError(f"aot_compile cannot save this function: {cause}")
    return precompiled.for_aot_compile(entry.function(), rebuild)


def _rebuild(eager: Snapshot, anchored: int | None, request: Request, saved: Any) -> Function:
    """`saved` is AOTAutograd's entry, or the reason why there is none."""
    whole = WholeGraph(None if eager.problem else eager.module(), request.options.strict)
    entry = Entry(whole, anchored)
    if isinstance(saved, str):
        entry.compiled = whole.always(saved)
        return entry.function()
    with stored.loading() as graphs:
        wrapped = caches.deserialize_bundled_cache_entry(saved)
    compilation = Compilation(entry, request)
    compilation.add_loaded(graphs)
    compilation.finish(wrapped)
    return entry.function()


def _decompositions_for(module: GraphModule, training: bool) -> Table:
    """Without `detach`, a scan's step would save one of its own results, which PyTorch refuses."""
    table = decompositions(training)
    graphs = [x.graph for x in module.modules() if isinstance(x, GraphModule)]
    if any(getattr(x.target, "__name__", "") == "scan" for graph in graphs for x in graph.nodes):
        return {op: pieces for op, pieces in table.items() if op is not aten.detach.default}
    return table


class _Tracing:
    """Has AOTAutograd trace a graph of Dynamo's, or find it in the cache. It holds no examples."""

    def __init__(
        self,
        compilation: Compilation,
        request: Request,
        anchored: int | None,
        examples: Sequence[Any],
    ) -> None:
        self._compilation, self._request, self._anchor = compilation, request, anchored
        self._argument_count = len(examples)
        self._views_of_leaves = mutations.views_of_leaves(examples)
        self._watch = Watch()
        self._traced = self._is_kept = False
        self._lost_guard: Callable[[], str | None] | None = None
        self._partitioned_backward: GraphModule | None = None
        # These are set when the forward, or the only graph, is compiled.
        self._metadata: internals.Metadata
        self._findings: Findings

    def run(self, module: GraphModule, examples: Sequence[Any], must_save: bool) -> Function:
        """Raises Untranslatable if only eager would be right."""
        tag = None
        if must_save:  # Dynamo saves all the guards itself, and no other graph finds this entry.
            tag = uuid.uuid4().hex
        elif caches.is_supported() and (tag := key.tag(module, examples, self._request.options)):
            self._lost_guard = caches.watch_guards(module)
        self._is_kept = tag is not None
        serializable = functools.partial(caches.SerializableAOTDispatchCompiler, StoredGraph)
        compiler = internals.aot_autograd(
            fw_compiler=serializable(functools.partial(self._compile_forward, True)),
            bw_compiler=serializable(self._accept_backward),
            inference_compiler=serializable(functools.partial(self._compile_forward, False)),
            decompositions=_decompositions_for(module, self._request.training),
            partition_fn=self._partition,
            keep_inference_input_mutations=True,
        )
        try:
            with (
                caches.caching_under(tag),
                stored.loading() as loaded,
                overriding_composites(),
                backward.separate_gradients(module),
                self._watch,
            ):
                wrapped: Function = compiler(module, examples)
        except Exception as error:
            if self._traced or isinstance(error, internals.TorchDynamoException):
                raise
            # Dynamo took these ops, so either eager runs them, or it has an error of its own.
            first_line = str(error).strip().partition("\n")[0]
            cause = f"PyTorch cannot trace it: {first_line}"
            if not self._watch.objection:
                log.warning("running a graph in PyTorch, since %s", cause)
            raise Untranslatable(self._watch.objection or cause) from error
        finally:
            self._lost_guard = self._partitioned_backward = None
        if self._traced:
            self._find_signature()
        else:
            self._compilation.add_loaded(loaded)
        self._compilation.finish(wrapped)
        return wrapped

    def _find_signature(self) -> None:
        """AOTAutograd goes on filling in its metadata after it has called the compilers."""
        if self._request.shortcuts:
            self._findings.signature = self._metadata.plain_signature(self._argument_count)

    def _before_saving(self) -> str | None:
        self._find_signature()
        if self._metadata.has_effects:
            return "it has ops with effects"
        guard = self._lost_guard and self._lost_guard()
        return f"a hit would not guard {guard}" if guard else None

    def _end_tracing(self) -> None:
        self._traced = True
        if self._watch.objection:
            raise Untranslatable(self._watch.objection)

    def _partition(
        self, joint: GraphModule, *args: Any, **settings: Any
    ) -> tuple[GraphModule, GraphModule]:
        self._end_tracing()
        flex_attention.expand_scatters(joint.graph)
        chunk_losses(joint, self._request.options)
        chooser = products_of(joint, self._request.options)
        modules = partition(joint, *args, anchor=self._anchor, chooser=chooser, **settings)
        tangents = internals.tangents(*(module.graph for module in modules))
        self._compilation.add_tangents(tangents)
        # Without some results' gradients, an input's would have to be zeros or None, as in eager.
        if self._watch.has_zero_gradient and len(tangents) > 1 + (self._anchor is not None):
            raise Untranslatable("one of several results has a derivative of zero, such as sgn's")
        self._partitioned_backward = modules[1]
        return modules

    def _compile_forward(self, has_backward: bool, module: GraphModule, _: Any) -> StoredGraph:
        self._end_tracing()
        self._metadata = metadata = internals.Metadata(module.graph)
        mutations.refuse_unsafe(module.graph, metadata, has_backward, self._views_of_leaves)
        if not has_backward:
            chunk_losses(module, self._request.options)
        donated = metadata.take_donations() if has_backward else []
        self._findings = Findings(has_backward, metadata.static_inputs, donated)
        graph = StoredGraph(module, self._is_kept, self._findings, self._before_saving)
        self._compilation.add_forward(graph, module)
        return graph

    def _accept_backward(self, module: GraphModule, _: Any) -> StoredGraph:
        graph = StoredGraph(module, self._is_kept)
        if graph.snapshot and self._partitioned_backward:
            stored.pickle_as(self._partitioned_backward, graph.snapshot)
        self._compilation.add_backward(graph, lambda: module)
        return graph
