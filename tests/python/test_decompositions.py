"""Every decomposition against the eager kernel that it stands for, at that kernel's edges.

Eager runs each expression, forward and backward. Whenever it calls a kernel that has a
decomposition, that runs too, on the same tensors, so no graph needs compiling.
"""

import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from harness import check_each, expressions
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from crossfuse.pytorch.trace.decompositions.table import decompositions

pytestmark = pytest.mark.cpu

# x and y are [2, 4, 6, 6], v is [4], and i is [2, 6, 6] with values below 4.
ELEMENTWISE = """
    F.celu(x, 0.7); F.elu(x); F.elu(x * 1, 0.3, True); F.gelu(x); F.gelu(x, approximate="tanh")
    F.glu(x, 1); F.hardshrink(x, 0.3); F.hardsigmoid(x); F.hardswish(x); F.hardtanh(x, -0.3, 0.3)
    F.leaky_relu(x, 0.3); F.logsigmoid(x); F.mish(x); F.prelu(x, v); x.sigmoid(); F.silu(x)
    F.softplus(x); F.softplus(x, 2.5, 0.75); F.softshrink(x, 0.3); x.tanh(); x.relu()
    F.threshold(x, 0.3, -7); F.threshold(i - 2, -1.5, 9); x.deg2rad(); x.rad2deg(); x.isneginf()
    x.detach().heaviside(y.detach()); x.isposinf(); x.logaddexp(y); x.logaddexp2(y); x.logit()
    x.logit(0.3); (x.abs() + 2).mvlgamma(2); x.nan_to_num(); x.nan_to_num(1, 2, 3); x.sinc()
    torch.special.entr(x); aten.special_ndtr(x); torch.special.xlog1py(x, y); x.xlogy(y)
    torch.special.xlog1py(x, -1); torch.special.xlog1py(0, x); x.xlogy(0); torch.xlogy(0, x)
    x.addcmul(y, y); x.addcmul(y, x, value=0.001); i.addcmul(i, i, value=2.5)
    x.addcdiv(x, y, value=0.001); aten.native_dropout(x, 1.0, True)
    aten.native_dropout(x, 0.0, True); aten.native_dropout(x, 0.5, False)
    (i > 1).float().bernoulli(); aten.bernoulli.p(x.detach(), 1.0)
    aten.bernoulli.Tensor(x.detach(), (y > 0).float()); torch.eye(3).to(x.dtype).multinomial(1)
    F.smooth_l1_loss(x, y, reduction="none", beta=0.3); F.huber_loss(x, y, "none", 0.3)
    F.mse_loss(x, y, reduction="none"); F.soft_margin_loss(x, y.detach().sign(), reduction="none")
    F.binary_cross_entropy(x.sigmoid(), y.detach().sigmoid(), reduction="none")
    F.binary_cross_entropy(x, (y > 0).to(x), reduction="none")
    F.binary_cross_entropy_with_logits(x, y.sigmoid(), reduction="none")
    torch._foreach_addcmul([x], [y], [y], 0.3); torch._foreach_lerp([x], [y], 0.7)
"""
REDUCTIONS = """
    x.aminmax(dim=1); x.aminmax(); x.count_nonzero(); x.count_nonzero((0, 2)); x.dist(y, 3)
    x.norm(dim=1); x.norm(0, 1); x.norm(math.inf, 1); x.norm(-math.inf, 1); x.norm(-1.5, 1)
    x.norm(1); x[:0].norm(dim=0); aten.norm.Scalar(x); aten.norm.ScalarOpt_dim(x, 1, [1])
    x.logsumexp(1); aten.norm.ScalarOpt_dtype(x, 2, dtype=torch.float64); x[:0].logsumexp(0)
    x.nansum(1); aten.norm.ScalarOpt_dim_dtype(x, 3, [1], True, dtype=torch.float64)
    x.renorm(2, 1, 0.5); x[0, 0].trace(); i[0].trace(); aten._safe_softmax(x, 1); x.softmax(1)
    x.log_softmax(1); x[0, :, 0].addr(v, y[0, 0, 0], beta=0, alpha=2)
    x[0, :, 0].addr(v, y[0, 0, 0], beta=0.5); torch.linalg.cross(x[:, :3], y[:, :3], dim=1)
    F.nll_loss(x, i, v.detach().abs(), ignore_index=1); F.nll_loss(x, i, reduction="none")
    F.nll_loss(x[..., 0, 0], i[:, 0, 0] * 0, ignore_index=0); F.nll_loss(x[0, :, 0, 0], i[0, 0, 0])
    F.nll_loss(x[..., 0, 0], i[:, 0, 0] - 4); F.mse_loss(x, y); F.huber_loss(x, y)
    F.smooth_l1_loss(x, y); F.mse_loss(x[:0], y[:0]); F.soft_margin_loss(x, y.detach().sign())
    F.multi_margin_loss(x[0, :, 0].t(), i[0, 0], 2, 0.5)
    F.multi_margin_loss(x[0, :, 0].t(), i[0, 0], weight=v.detach(), reduction="none")
    F.multi_margin_loss(v, i[0, 0, 0]); F.multi_margin_loss(x[0, :, 0].t(), i[0, 0] + 4)
    F.multilabel_margin_loss(x[0, 0], i[0] - 1, reduction="none")
    F.multilabel_margin_loss(v, i[0, 0, :4]); F.multilabel_margin_loss(x[0, 0], i[0] + 6)
    F.binary_cross_entropy(x.sigmoid(), y.detach().sigmoid(), y.detach()[0])
    F.binary_cross_entropy_with_logits(x, y.sigmoid(), y.detach()[0], pos_weight=i[0, 0] + 0.5)
"""
NORMS = """
    F.batch_norm(x, None, None, v, v, True); F.batch_norm(x, *STATS[:2], v)
    aten._native_batch_norm_legit(x, v, v, *STATS[:2], False, 0.1, 1e-5)[0]
    aten._native_batch_norm_legit.no_stats(x, v, None, True, 0.1, 1e-5)[0]
    aten._native_batch_norm_legit_functional(x, v, v, *STATS[:2], True, 0.1, 1e-5)
    aten._native_batch_norm_legit_no_training(x, v, v, *STATS[:2], 0.1, 1e-5)[0]
    aten._batch_norm_with_update_functional(x.detach(), *STATS, 0.1, 1e-5)
    aten._batch_norm_with_update(x, v, v, *STATS[:2], 0.1, 1e-5)[0]
    aten._batch_norm_no_update(x.detach(), *STATS, 0.1, 1e-5)[0]; F.group_norm(x, 2, v, v)
    F.group_norm(x, 4); F.layer_norm(x, (6, 6), y[0, 0], y[1, 1]); F.layer_norm(x[:0], (6,))
    aten._weight_norm_interface(x.detach(), y.detach()[:, :1, :1, :1].contiguous(), 0)
""".replace("STATS", "v.detach().abs().repeat(4, 1)")
MOVEMENT = """
    F.adaptive_avg_pool2d(x, (4, 5)); F.adaptive_avg_pool2d(x, (2, 3))
    F.adaptive_avg_pool2d(x, (7, 2)); F.adaptive_avg_pool2d(x, (0, 2))
    F.adaptive_max_pool2d(x, (2, 3)); F.max_pool2d(x, 3, 2, 1)
    F.affine_grid(y[:, 0, :2, :3], (2, 1, 3, 4), False)
    aten.affine_grid_generator(y[:, 0, :2, :3], (2, 1, 1, 4), True); F.unfold(x, 2, 2, 1, 2)
    F.fold(x.flatten(2)[..., :4], 3, 2); F.channel_shuffle(x, 2); F.pixel_shuffle(x, 2)
    F.pixel_unshuffle(x, 3); F.pad(x[0], (5, -1), "reflect"); F.pad(x, (2, 1, -1, 5), "reflect")
    F.pad(x, (1, 2, 0, 1, 3, 0), "reflect"); F.pad(x[0], (7, -1), "replicate")
    F.pad(x, (2, -1, 0, 9), "replicate"); F.pad(x, (1, 2, 0, 1, 3, -1), "replicate")
    torch.block_diag(x[0, 0], v, i[0].to(x)); aten._chunk_cat([x.detach(), y.detach()[:1]], 0, 3)
    x[0].diag_embed(-1, 0, 2); x.diagonal(1, 1, 3); aten.resize_as(x.detach(), y.detach()[0])
    x.rot90(3, (1, 3)); torch.stack([x, y], -1); x.take(i - 2); x.take(i + 288)
    F.embedding(i, x[0, 0], 1); F.embedding(i, x[0, 0], scale_grad_by_freq=True)
    aten._unsafe_masked_index(v, i > 1, [i + (i < 2) * 9], 0.5); x[:, -1]; x[:, 1:9:2]; x[:, 3:1]
    x.unfold(2, 2, 3); x.unfold(3, 4, 1); torch.alias_copy(x)
    torch.as_strided_copy(x, (3, 2), (1, 7), 2); torch.diagonal_copy(x, -1)
    torch.expand_copy(v, (2, 4)); x.detach().narrow_copy(1, -3, 2)
    torch.permute_copy(x, (3, 0, 2, 1)); torch.split_with_sizes_copy(x, [0, 3, 1], 1)
    torch.t_copy(x[0, 0]); torch.squeeze_copy(x[:1]); torch.squeeze_copy(x, 0)
    torch.squeeze_copy(x[:1], (0, 1)); x.mT; torch.transpose_copy(x, 0, -1); torch.unbind_copy(x, 1)
    torch.unfold_copy(x, 1, 2, 2); torch.unsqueeze_copy(x, -1); torch.view_copy(x, (8, -1))
    torch.eye(3, dtype=x.dtype); torch.eye(2, 0); torch.hann_window(5, dtype=x.dtype)
    torch.hann_window(1); torch.hann_window(6, False)
"""
SELECTIONS = """
    F.adaptive_avg_pool3d(x, (3, 4, 7)); F.adaptive_max_pool3d(x, (3, 2, 5))
    F.adaptive_max_pool2d(x, (4, 5)); F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2)
    F.max_unpool3d(*F.max_pool3d(x, 2, return_indices=True), 2); x.detach().histc(7, -1, 1.5)
    x.detach().histc(70); torch.isin(i, i[0, 0]); torch.isin(x, x[0], invert=True); torch.isin(i, 2)
    torch.isin(2, i); x.masked_scatter(y > 0, y); x.masked_scatter(y[..., :1] > 0, y)
    x.masked_scatter(y != 0, v); x.index_reduce(2, i[0, 0], y, "amax", include_self=False)
    x.detach().put(torch.arange(4) * -7, v.detach()); x.detach().put(i, y.detach()[:, 0], True)
    aten.embedding_renorm(x.detach()[0, 0], i[0, 0], 2.0, 2.0); x.logcumsumexp(2)
    torch.cdist(x, y[0], 1); torch.cdist(x, y); torch.cdist(x.view(-1, 6), y.view(-1, 6) + 1)
    torch.kaiser_window(7); torch.kaiser_window(6, False); torch.kaiser_window(9, False, 3.5)
    F.fold(x.view(2, 12, 12), (7, 4), (3, 2), (2, 1), (2, 0), (2, 1))
    F.fold(x.view(24, 12), (1, 23), (1, 12)); F.fold(x.view(2, 16, 9), (13, 14), 4, stride=4)
    aten.uniform(x.detach(), 2, 2); aten.normal_functional(x.detach(), 3, 0)
    aten.exponential(x.detach(), math.inf)
"""
GRIDS = "\n".join(
    f"F.grid_sample({operands}, {mode!r}, {padding!r}, {corners})"
    for operands in ("x, y[..., :2]", "x[None], y[None, ..., :3]")
    for mode in ("bilinear", "nearest", "bicubic")
    for padding in ("zeros", "border", "reflection")
    for corners in (False, True)
)
# A layer of width 6 with two heads. Z is x[0], and each W is a square weight with its bias.
ENCODER_LAYERS = "\n".join(
    f"aten._transformer_encoder_layer_fwd(Z, 6, 2, Y[0, :3].flatten(0, 1), Y[1, 0, :3].flatten(), "
    f"W, {gelu}, {first}, 1e-3, *Y[1, 1, :4], W, W, {mask})"
    for gelu, first in [(True, False), (False, True)]
    for mask in [
        "None, None",
        "Z[..., 0] > 0.5, 1",
        "Z[0].relu(), 0",
        "i.expand(4, 2, 6, 6) > 0, 2",
    ]
)
for name, text in {
    "W": "Y[0, 3], Y[1, 2, 0]",
    "Y": "(y.detach() / 2)",
    "Z": "x.detach()[0]",
}.items():
    ENCODER_LAYERS = ENCODER_LAYERS.replace(name, text)
# Only a GPU has kernels for these.
ON_CUDA = (
    "cudnn_batch_norm cudnn_batch_norm_backward _fused_rms_norm _fused_rms_norm_backward".split()
)

# At a NaN, eager's vector loop and its tail give different gradients.
UNSETTLED_AT_NAN = "elu_backward hardswish_backward hardtanh_backward".split()

INFINITE = [math.inf, -math.inf, math.nan]
FINITE = [0.0, -0.0, 1, -1, 0.3, -0.3, 0.5, 2.9, -2.9, 1e-30, 20, -20, 100, -100, 300]
TOLERANCES = {torch.float64: 1e-7, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


class Comparison(TorchDispatchMode):
    def __init__(self, exact=False):
        super().__init__()
        self.seen, self.problems, self.exact = set(), [], exact

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op not in decompositions(training=True):
            return op(*args, **kwargs)
        if op.overloadpacket.__name__ in UNSETTLED_AT_NAN:
            args = tree_map_only(torch.Tensor, lambda x: x.masked_fill(x.isnan(), 0), args)
        got = self.decomposed(op, *tree_map_only(torch.Tensor, torch.detach, (args, kwargs)))
        try:
            want = op(*args, **kwargs)
        except NotImplementedError:  # Of such errors, the backend asks eager.
            raise
        except (RuntimeError, IndexError):
            if got is not NotImplemented:
                self.problems.append(f"{op}: eager's error is lost")
            raise
        if got is not NotImplemented:
            self.seen.add(op)
            for a, b in zip(tree_leaves(got), tree_leaves(want), strict=True):
                self.compare(op, a, b)
        return want

    @staticmethod
    def decomposed(op, args, kwargs):
        try:
            return decompositions(training=True)[op](*args, **kwargs)
        except IndexError:
            return NotImplemented

    def compare(self, op, got, want):
        if got is None or want is None or not want.numel():  # Eager's placeholders differ.
            return
        tolerance = 0 if self.exact else TOLERANCES.get(want.dtype, 0)
        scale = 1 if self.exact else want.double().nan_to_num(0, 0, 0).abs().median().item() + 1
        try:
            torch.testing.assert_close(
                got.to(want.dtype), want, rtol=tolerance, atol=tolerance * scale, equal_nan=True
            )
        except AssertionError as error:
            self.problems.append(f"{op}: {' '.join(str(error).split())}")


def operands(dtype, edges=()):
    def floats(*shape):
        x = torch.randn(shape)
        if edges:
            chosen = torch.tensor(edges)[torch.randint(len(edges), shape)]
            x = torch.where(torch.rand(shape) < 0.5, chosen, x)
        return x.to(dtype).requires_grad_()

    return floats(2, 4, 6, 6), floats(2, 4, 6, 6), floats(4), torch.randint(4, (2, 6, 6))


def compare_all(text, args, **settings):
    comparison = Comparison(**settings)
    for source, fn in expressions("x, y, v, i", text).items():
        before = len(comparison.problems)
        with comparison, warnings.catch_warnings(action="ignore"):
            try:
                results = [y for y in tree_leaves(fn(*args)) if y.requires_grad][:1]
                torch.autograd.backward(results, [torch.randn_like(y) for y in results])
            except (RuntimeError, IndexError, ValueError):
                pass
        comparison.problems[before:] = [f"{source}: {p}" for p in comparison.problems[before:]]
    if comparison.problems:
        pytest.fail("\n".join(comparison.problems))
    return comparison.seen


def resamplings(modes, factors):
    inputs = {1: "x[0]", 2: "x", 3: "x[None]"}
    return "\n".join(
        f"F.interpolate({inputs[rank]}, {setting}, mode={mode!r})"
        for mode, ranks in modes.items()
        for rank in ranks
        for setting in [f"scale_factor={n}" for n in factors] + ["size=1", "size=6", "size=49"]
    )


MODES = {"nearest": (1, 2, 3), "nearest-exact": (1, 2, 3), "linear": (1,), "bilinear": (2,)}
RESAMPLING = resamplings(MODES | {"trilinear": (3,), "bicubic": (2,)}, [0.4, 1.1, 1.7, 2.05, 3])
RESAMPLING += "\n" + resamplings(
    dict.fromkeys(["bilinear", "bicubic", "lanczos"], (2,)), [0.4, 1.7, "0.7, align_corners=True"]
).replace("mode=", "antialias=True, mode=")
RANGES = "\n".join(
    f"torch.{op}({start}, {end}, {count}, dtype=x.dtype)"
    for op in ("linspace", "logspace")
    for start, end in [(6.8, 2.1), (-1, 3), ("v[0]", 2), (0.3, "v[1]"), ("v[2]", "v[3]")]
    for count in (0, 1, 2, 7, 400)
).replace("v[", "v.detach()[")


def test_every_decomposition_is_held_to_eager():
    everything = "\n".join(
        [
            ELEMENTWISE,
            REDUCTIONS,
            NORMS,
            MOVEMENT,
            SELECTIONS,
            GRIDS,
            RESAMPLING,
            RANGES,
            ENCODER_LAYERS,
        ]
    )
    seen = compare_all(everything, operands(torch.float32))
    names = {str(op) for op in decompositions(training=True).keys() - seen}
    assert {x for x in names if "_foreach_" not in x and x.split(".")[1] not in ON_CUDA} == set()


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_elementwise_ops_at_thresholds_and_infinities(dtype):
    compare_all(ELEMENTWISE, operands(dtype, FINITE + INFINITE))


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_the_rest_in_each_type(dtype):
    compare_all(
        "\n".join([REDUCTIONS, NORMS, MOVEMENT, SELECTIONS, RESAMPLING, ENCODER_LAYERS]),
        operands(dtype),
    )


def test_reductions_and_movement_with_infinities():
    compare_all(
        REDUCTIONS + MOVEMENT + SELECTIONS, operands(torch.float32, [0, 1, -1] * 9 + INFINITE)
    )


@pytest.mark.parametrize("dtype", [*TOLERANCES, torch.int64, torch.uint8], ids=str)
def test_linspace_is_exact(dtype):
    table = expressions(
        "x",
        """torch.linspace(6.8, 2.1, 7, dtype=x.dtype); torch.linspace(0, 199, 400, dtype=x.dtype)
        torch.linspace(0, 100, 31, dtype=x.dtype); torch.linspace(2.5, 9, 1, dtype=x.dtype)
        torch.linspace(1, 2, 0, dtype=x.dtype)""",
    )
    check_each(table, (torch.zeros(1, dtype=dtype),), exact=True)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_nearest_pixels_are_eagers_for_every_ratio(mode, dtype):
    comparison = Comparison(exact=True)
    with comparison:
        for length in range(1, 30):
            line = torch.arange(length, dtype=dtype).expand(1, 1, -1)
            for x in (line, line[None]):  # Each takes another kernel.
                for size in range(1, 100):
                    F.interpolate(x, size=(1, size)[4 - x.dim() :], mode=mode)
                for factor in (1.1, 1.2, 1.5, 1.7, 2.05, 2.3, 2.5, 3, 3.3):
                    F.interpolate(x, scale_factor=(1, factor)[4 - x.dim() :], mode=mode)
    assert comparison.seen
    assert not comparison.problems, "\n".join(comparison.problems[:9])
