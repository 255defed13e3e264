"""The statements that programs are made of.

{x} and {y} are tensors, {d} and {e} are dims of {x}, {c} is a constant, and {t} is a type.
Dynamo drops an `x[i]` that nothing uses before a backend sees it, so each of those has a user.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Kind:
    weight: float
    templates: list[str]
    writes: bool = False  # To {x}.
    reads_state: bool = False  # {y} is the last argument, which is often a buffer.
    rounds: bool = False  # Its result may differ from eager's in the last bits.
    jumps: bool = False  # Its result or gradient may jump when an operand changes by that much.
    fails: bool = False  # It is there for the error that eager may raise.


def _kind(weight, text, **traits):
    templates = filter(None, map(str.strip, text.replace("\n", ";").split(";")))
    return Kind(weight, list(templates), **traits)


KINDS = [
    _kind(
        6,
        """{x}.transpose({d}, {e}); {x}[1:]; {x}[:-1]; {x}[..., ::2]; {x}[..., 1:]; {x}[0]
        {x}[..., -1]; {x}.view(-1); {x}.reshape(-1); {x}.flatten(); {x}.unsqueeze({d})
        {x}.squeeze(); {x}.detach(); {x}.expand(2, *{x}.shape); {x}[None].expand(2, *{x}.shape)[1]
        {x}.diagonal(); {x}[n % 3]; {x}.unfold({d}, 1, 2); {x}.unfold({d}, 2, 3)
        {x}.unfold({d}, 2, 1); {x}.chunk(2, {d})[-1]; {x}.unbind({d})[0]; {x}.contiguous()
        {x}.narrow({d}, 1, 2); {x}[:0]; {x}[n % 2 :]; {x}.real; {x}.imag; {x}.conj()
        torch.view_as_real({x}); {x}.as_strided((2,), (2,))""",
    ),
    _kind(
        6,
        """{x} + {y}; {x} * {y}; {x} - {y}; {x} * {c}; {x} + {c}
        -{x}; {x}.clone(); {x} * {x}; {x} * f; {x} + n; {x} * {x}.shape[{d}]
        {x} + (n * 6364136223846793005 + 1) % 7; {x}.addcmul({y}, {y}, value=0.5); {x} @ {y}
        {x} @ {y}.mT; {x}.float(); {x}.double()
        checkpoint(lambda a, b: a * b * a, {x}, {y}, use_reentrant=False); torch.zeros_like({x})""",
    ),
    # The backward needs a value that it could compute again, if {y} were not to change.
    _kind(
        2.5,
        "{x} * ({y} + 1); {x} * {y}.clone(); {x} * -{y}; {x} * {y}.flip(-1); {x} * {y}[0].float()",
        reads_state=True,
    ),
    _kind(
        3,
        """{x}.sum({d}); {x}.sum(); {x}.sum({d}, keepdim=True); {x}.cumsum({d}); {x}.flip({d})
        {x}.roll(1, {d}); {x}.roll(n % 5, {d}); torch.cat([{x}, {y}], {d}); torch.stack([{x}, {y}])
        F.pad({x}, (1, -1), value={c}); {x}.repeat(2, *[1] * {x}.dim()); {x}.tril(); {x}[j].clone()
        {x}[..., i].clone(); {x}[-1 - i].clone(); {x}.index_select({d}, j); {x}.index_add(0, j, {y})
        {x}.index_fill({d}, i - 1, {c}); {x}.index_put((j,), {y}, accumulate=True)
        F.embedding(j, {x}); F.one_hot(j, 3); {x}[j][:1].clone()
        {x}.gather(0, j.view(-1, *[1] * ({x}.dim() - 1))); F.channel_shuffle({x}, 2)
        F.interpolate({x}, scale_factor=2.05); F.interpolate({x}, scale_factor=1.5)""",
    ),
    _kind(
        2,
        """{x}.relu(); {x}.abs(); {x}.amax({d}); {x}.max({d})[0]; {x}.argmax({d}); {x} > {y}
        {x}.floor(); torch.where({x} > 0, {x}, {y}); {x}.masked_fill({y} > 0, {c}); {x}.clamp(-1, 1)
        {x}.to({t}); {x}.maximum({y}); {x}.sort(stable=True)[0]; {x}.to(FLOAT8); {x}.sgn()
        {x}.long() // 2; F.max_pool2d({x}, 2); {x}.logical_and({y}); {x}.long() % {y}.long()""",
        jumps=True,
    ),
    _kind(
        2,
        """{x}.sin(); {x}.tanh(); {x}.sigmoid(); {x}.softmax({d}); {x}.log_softmax({d})
        {x}.mean({d}); {x} / ({y} * {y} + 1); F.gelu({x}); F.silu({x}); {x}.var({d})
        F.cross_entropy({x}, j); {x}.lerp({y}, 0.3); F.logsigmoid({x}); F.smooth_l1_loss({x}, {y})
        {x}.logaddexp({y})""",
        rounds=True,
    ),
    # The derivative is infinite at 0, which matters where the result is not used.
    _kind(0.4, "({x} * {x}).sqrt()", rounds=True, jumps=True),
    _kind(
        6,
        """{x}.add_({y}); {x}.mul_({y}); {x}.mul_({c}); {x}.add_({c}); {x}.copy_({y}); {x}.zero_()
        {x}.fill_({c}); {x}.neg_(); {x}.sub_({y}.detach()); {x}.add_({y}.detach(), alpha=2)
        {x}.mul_(f); {x}.add_(n); {x}.addcmul_({y}, {y}, value=0.5); {x}.index_add_(0, j, {y})
        {x}.index_fill_({d}, i, {c}); {x}.index_copy_(0, i, {y}[:2]); {x}[0].copy_({y}[-1])
        {x}[1:].mul_(2); {x}[..., ::2].add_(1); {x}.unfold({d}, 1, 2).mul_(2)
        {x}.__setitem__(i, {c}); torch._foreach_mul_([{x}], 2)""",
        writes=True,
    ),
    _kind(
        0.7, "{x}.relu_(); {x}.clamp_(min=0); {x}.masked_fill_({y} > 0, 1)", writes=True, jumps=True
    ),
    _kind(
        0.3,
        """{x}.half().masked_fill({y} > 0, -1e9); torch.bernoulli(({x} > 0) * 2.0); {x}.bool().abs()
        F.smooth_l1_loss({x}, {y}, beta=-0.5); {x}.char().fill_(n * 60); {x}.long().softmax({d})
        {x}.expand(2, *{x}.shape).add_(1); {x}.view(-1)[1:].add_({x}.view(-1)[:-1])
        {x}[j + 2].clone(); {x}.long() // (n - 3); {x} * (1 // (n - 3))""",
        jumps=True,
        fails=True,
    ),
]
