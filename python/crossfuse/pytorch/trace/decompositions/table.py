"""Which ops are decomposed, and by what.

A decomposition is a claim about eager's kernel, so none is used unless it is named here.
tests/python/test_decompositions.py holds each to that kernel, and fails for one that it lacks.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch

from crossfuse.pytorch.operators import overloads
from crossfuse.pytorch.tensors import DTYPES, is_carried, obstacle, storage_of
from crossfuse.pytorch.torch_internals import get_decompositions, tree_leaves, tree_map_only
from crossfuse.pytorch.trace.decompositions import (
    adaptive,
    draws,
    elementwise,
    foreach,
    grids,
    losses,
    pooling,
    ranges,
    resampling,
    sampling,
    selections,
    transformer,
)
from crossfuse.pytorch.trace.decompositions.batch_norm import with_cpu_statistics

log = logging.getLogger("crossfuse")
Table = dict[Any, Callable[..., Any]]

_BATCH_NORMS = """_native_batch_norm_legit _native_batch_norm_legit.no_stats
    _native_batch_norm_legit_functional _batch_norm_with_update_functional"""
_PYTORCHS = f"""
    celu elu elu_backward gelu_backward glu glu_backward hardshrink hardsigmoid hardsigmoid_backward
    hardswish hardswish_backward hardtanh_backward leaky_relu_backward log_sigmoid_forward
    log_sigmoid_backward mish mish_backward _prelu_kernel _prelu_kernel_backward sigmoid_backward
    silu_backward softplus softplus_backward softshrink softshrink_backward tanh_backward
    native_dropout_backward

    deg2rad rad2deg heaviside isneginf isposinf logaddexp logaddexp2 logit logit_backward mvlgamma
    nan_to_num sinc special_entr special_xlog1py special_xlog1py.other_scalar
    special_xlog1py.self_scalar xlogy.Tensor xlogy.Scalar_Other xlogy.Scalar_Self

    aminmax count_nonzero count_nonzero.dim_IntList dist linalg_vector_norm logsumexp nansum
    norm.Scalar norm.ScalarOpt_dim norm.ScalarOpt_dim_dtype norm.ScalarOpt_dtype renorm trace
    _safe_softmax _softmax_backward_data _log_softmax_backward_data addr linalg_cross
    _euclidean_dist

    {_BATCH_NORMS} _batch_norm_no_update _native_batch_norm_legit_no_training batch_norm_backward
    native_batch_norm_backward cudnn_batch_norm cudnn_batch_norm_backward native_group_norm
    native_group_norm_backward native_layer_norm_backward _fused_rms_norm _fused_rms_norm_backward
    _weight_norm_interface

    binary_cross_entropy_backward binary_cross_entropy_with_logits huber_loss huber_loss_backward
    mse_loss_backward nll_loss_forward nll_loss2d_forward smooth_l1_loss

    _adaptive_avg_pool2d affine_grid_generator im2col channel_shuffle
    pixel_shuffle pixel_unshuffle reflection_pad1d reflection_pad2d reflection_pad3d
    reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward replication_pad1d
    replication_pad2d replication_pad3d

    block_diag _chunk_cat diag_embed eye eye.m resize_as rot90
    stack take embedding_dense_backward _unsafe_masked_index _unsafe_masked_index_put_accumulate
    diagonal_backward select_backward slice_backward unfold_backward

    alias_copy as_strided_copy diagonal_copy expand_copy narrow_copy permute_copy
    split_with_sizes_copy squeeze_copy squeeze_copy.dim squeeze_copy.dims t_copy transpose_copy.int
    unbind_copy.int unfold_copy unsqueeze_copy view_copy
"""
# The partitioner recomputes only ops that it knows. Given these in pieces, it can save a row's
# statistics in place of a whole result.
_PYTORCHS_FOR_TRAINING = "_log_softmax native_layer_norm detach transpose.int"
# Their pieces only move elements, and so take complex numbers and float8 too.
_MOVING = "stack select_backward slice_backward diagonal_backward diag_embed"
_RANGE = "{0} {0}.Scalar_Tensor {0}.Tensor_Scalar {0}.Tensor_Tensor"
_OURS: dict[str, Callable[..., Any]] = {
    "addcmul": elementwise.addcmul,
    "addcdiv": elementwise.addcdiv,
    "threshold": elementwise.threshold,
    "threshold_backward": elementwise.threshold_backward,
    "bernoulli bernoulli.p bernoulli.Tensor": draws.bernoulli,
    "multinomial": sampling.multinomial,
    "native_dropout": draws.dropout,
    "uniform": draws.uniform,
    "normal_functional": draws.normal,
    "exponential": draws.exponential,
    "_adaptive_avg_pool3d": adaptive.average,
    "_adaptive_avg_pool2d_backward": functools.partial(adaptive.average_backward, 2),
    "_adaptive_avg_pool3d_backward": functools.partial(adaptive.average_backward, 3),
    "adaptive_max_pool2d adaptive_max_pool3d": adaptive.maximum,
    "adaptive_max_pool2d_backward": functools.partial(adaptive.maximum_backward, 2),
    "adaptive_max_pool3d_backward": functools.partial(adaptive.maximum_backward, 3),
    "max_unpool2d max_unpool3d": adaptive.unpool,
    "grid_sampler_2d grid_sampler_3d": grids.sample,
    "col2im": grids.fold,
    "histc": selections.histogram,
    "isin.Tensor_Tensor isin.Tensor_Scalar isin.Scalar_Tensor": selections.is_in,
    "masked_scatter": selections.masked_scatter,
    "index_reduce": selections.index_reduce,
    "put": selections.put,
    "embedding_renorm": selections.renormalize_rows,
    "_cdist_forward": selections.distances,
    "logcumsumexp": selections.log_cumulative_sum,
    "binary_cross_entropy": losses.binary_cross_entropy,
    "mse_loss": losses.mse_loss,
    "multi_margin_loss": losses.multi_margin_loss,
    "multilabel_margin_loss_forward": losses.multilabel_margin_loss_forward,
    "nll_loss_backward nll_loss2d_backward": losses.nll_loss_backward,
    "smooth_l1_loss_backward": losses.smooth_l1_loss_backward,
    "soft_margin_loss": losses.soft_margin_loss,
    "soft_margin_loss_backward": losses.soft_margin_loss_backward,
    "_transformer_encoder_layer_fwd": transformer.encoder_layer,
    "hann_window hann_window.periodic": ranges.hann_window,
    "kaiser_window kaiser_window.periodic kaiser_window.beta": ranges.kaiser_window,
    _RANGE.format("linspace"): ranges.linspace,
    _RANGE.format("logspace"): ranges.logspace,
}


def _unshared(result: Any, operands: Any) -> Any:
    """Pieces may come to a view, as a shuffle of one group does, where the kernel copies."""
    given = {storage_of(x) for x in tree_leaves(operands)}
    return tree_map_only(torch.Tensor, lambda x: x.clone() if storage_of(x) in given else x, result)


def _or_whole(op: Any, decompose: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps an op whole if its pieces would run in PyTorch anyway, or cannot take its arguments."""

    moves = op in overloads(_MOVING)

    def guarded(*args: Any, **kwargs: Any) -> Any:
        for leaf in tree_leaves((args, kwargs)):
            foreign_type = isinstance(leaf, torch.dtype) and leaf not in DTYPES
            is_foreign = isinstance(leaf, torch.Tensor) and obstacle(leaf)
            if foreign_type or (is_foreign and not (moves and is_carried(leaf))):
                return NotImplemented
        try:
            result = decompose(*args, **kwargs)
        except (ArithmeticError, RuntimeError, TypeError, ValueError) as problem:
            log.debug("keeping %s whole: %s", op, problem)
            return NotImplemented
        return result if op.is_view else _unshared(result, (args, kwargs))

    return guarded


@functools.cache
def decompositions(training: bool) -> Table:
    theirs = _PYTORCHS + (_PYTORCHS_FOR_TRAINING if training else "")
    table: Table = get_decompositions(overloads(theirs))
    table |= {op: with_cpu_statistics(table[op]) for op in overloads(_BATCH_NORMS) if op in table}
    table |= {op: ours for names, ours in _OURS.items() for op in overloads(names)}
    table |= foreach.table() | resampling.KERNELS
    if training:
        table[torch.ops.aten.max_pool2d_with_indices_backward.default] = pooling.max_pool_backward
    return {op: _or_whole(op, decompose) for op, decompose in table.items()}
