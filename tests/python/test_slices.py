"""Products of which only a slice is used."""

import pytest
import torch
import torch.nn.functional as F
from harness import check, check_each, expressions

pytestmark = pytest.mark.cpu


def block(x, w, causal):
    q, k, v = (F.linear(x, each).unflatten(-1, (2, -1)).transpose(1, 2) for each in w[:3])
    q = q + torch.cat([-q[..., 8:], q[..., :8]], -1)
    mask = None if causal else torch.ones(x.shape[1], x.shape[1]).triu(-3).bool()
    y = F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal)
    x = F.layer_norm(x + y.transpose(1, 2).flatten(2), (32,))
    return x + F.linear(F.silu(F.linear(x, w[3])), w[4])


@pytest.mark.parametrize(
    ("rows", "causal", "dynamic"),
    [(slice(-1, None), True, True), (slice(9, 14), True, False), (0, False, False)],
)
def test_a_last_layer_computes_only_the_rows_that_are_used(rows, causal, dynamic):
    x, w = torch.randn(3, 100, 32), [torch.randn(32, 32) / 6 for _ in range(5)]
    calls = [(x[:2, :70].clone(), w)] * dynamic + [(x, w)]
    profile = check(
        lambda x, w: block(x, w, causal)[:, rows] * 2, *calls, dynamic=dynamic, rtol=1e-4, atol=1e-4
    )
    keys_and_values = 2 * x.nbytes
    assert sum(launch.bytes_written for launch in profile.launches) < keys_and_values + x.nbytes / 2


def test_slices_of_each_dim_of_a_product():
    table = expressions(
        "a, b",
        """(a @ b)[1]; (a @ b)[:, 3:7]; (a @ b)[..., -2:]; (a @ b)[2:, 5, 1:4]
        (a @ b).flatten(0, 1)[20:30]; (a @ b).view(4, 3, 4, 10)[:, :, 2]
        (a @ b)[:, ::3][:, 1]; (a @ b).view(4, 3, 40)[:, 1]
        (a @ b).view(8, 60)[:, 7:9]; (a @ b[0]).permute(2, 0, 1)[:, :, 11]; (a @ b).amax(1)[:, 4]
        (a @ b).sum(0)[3]; (a @ b).cumsum(1)[:, 5]; (a @ b).flip(1)[:, 2]; (a @ b).softmax(1)[:, 2]
        (a @ b).softmax(2)[:, 2]; (a @ b)[:, None].expand(4, 6, 12, 10)[:, 2]
        torch.cat([a @ b, a], 2)[:, 3]; torch.cat([a @ b, a], 2)[..., 8:12]
        (lambda y: y[:, 1] + y[:, 2])(a @ b); (lambda y: y[1].sum() + y[:, 1])(a @ b)""",
    )
    a, b = torch.randint(-3, 4, (4, 12, 9)).float(), torch.randint(-3, 4, (4, 9, 10)).float()
    check_each(table, (a, b))


def test_a_bad_index_in_an_unused_row_is_still_an_error():
    fn = torch.compile(lambda ids, w: (F.embedding(ids, w) @ w)[-1], backend="crossfuse")
    with pytest.raises(IndexError):
        fn(torch.tensor([99, 1, 2, 3]), torch.randn(16, 16))
