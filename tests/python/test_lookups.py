"""Searches, embedding bags, grid sampling, resizing and recurrent layers, compiled."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, check, check_each, compiled, expressions, leaf

import crossfuse


def test_searches_agree_with_eager_on_ties_nan_and_unsorted_rows():
    table = expressions(
        "rows, x, order",
        """torch.searchsorted(rows, x); torch.searchsorted(rows, x, side="right", out_int32=True)
        torch.searchsorted(rows[0], 1); torch.searchsorted(rows, x, sorter=order)
        torch.bucketize(x, rows[1], right=True); torch.bucketize(x[1:].long(), rows[2])
        torch.bucketize(x, rows[0, :0]); torch.bucketize(x[:0], rows[0])
        x.cummax(1); x.cummin(0)""",
    )
    rows, x = torch.randint(-4, 5, (3, 13)).float(), torch.randint(-5, 6, (3, 20)).float()
    rows[:2] = rows[:2].sort().values
    rows[1, -1] = x[0, 3] = x[0, 7] = math.nan
    check_each(table, (rows, x, rows.argsort()), exact=True)


def test_one_search_serves_rows_of_any_length():
    calls = [(torch.randn(n).sort().values, torch.randn(9)) for n in (3, 1000)]
    check(torch.searchsorted, *calls, dynamic=True, exact=True)


@pytest.mark.parametrize(
    ("device", "dtype"), [(DEVICE, torch.float32), ("reference", torch.float64)]
)
def test_embedding_bags_and_their_gradients(device, dtype):
    table = expressions(
        "w, i, at, s",
        """F.embedding_bag(i, w, at[:-1], mode="sum", per_sample_weights=s, padding_idx=2)
        F.embedding_bag(i, w, at, include_last_offset=True); F.embedding_bag(i, w, at, mode="max")
        F.embedding_bag(i.view(4, 3), w, padding_idx=2); F.embedding_bag(i.int().view(3, 4), w)
        F.embedding_bag(i.view(4, 3), w, mode="max", padding_idx=2)""",
    )
    indices = torch.tensor([2, 2, 2, 0, 6, 6, 1, 2, 5, 3, 0, 4])
    args = leaf(7, 5, dtype=dtype), indices, torch.tensor([0, 3, 3, 8, 12]), leaf(12, dtype=dtype)
    check_each(table, args, device=device)


def test_bags_of_one_length_are_one_kernel():
    table = torch.randn(50, 16)
    table[3, 2] = math.nan
    calls = [(torch.randint(5, shape), table) for shape in [(6, 4), (9, 3)]]
    assert len(check(F.embedding_bag, *calls, dynamic=True).launches) == 1
    check(lambda i, w: F.embedding_bag(i, w, mode="max"), calls[0], device="reference")


@pytest.mark.cpu
def test_bad_bags_raise():
    run, table = compiled(F.embedding_bag), torch.randn(4, 3)
    for indices, offsets in [([0, 4, 1], [0, 1]), ([0, 1, 2], [1, 2]), ([0, 1, 2], [0, 4])]:
        with pytest.raises(IndexError, match=r"out of range|offsets must"):
            run(torch.tensor(indices), table, torch.tensor(offsets))


@pytest.mark.parametrize(
    ("mode", "padding", "corners"),
    [("bilinear", "zeros", False), ("bicubic", "reflection", True), ("nearest", "border", False)],
)
def test_grid_sampling_and_its_gradients(mode, padding, corners):
    grid = torch.randn(2, 4, 7, 2)
    grid[0, 0, :3] = torch.tensor([[-1, 1], [0, 0], [1, 3]])
    args = leaf(2, 3, 5, 6), grid.requires_grad_()
    device = DEVICE if mode == "bilinear" else "reference"
    settings = {"device": device, "rtol": 1e-4, "atol": 1e-4}
    check(lambda x, grid: F.grid_sample(x, grid, mode, padding, corners), args, **settings)


def test_filtered_resizing_and_folding_with_gradients():
    table = expressions(
        "x",
        """F.interpolate(x, (5, 13), mode="bicubic", antialias=True)
        F.interpolate(x, scale_factor=1.5, mode="bicubic")
        F.fold(x.flatten(1, 2), (5, 7), 3, padding=(1, 0), stride=(2, 2))""",
    )
    check_each(table, (leaf(2, 2, 9, 9),), rtol=1e-4, atol=1e-5)


def test_antialiasing_serves_any_size():
    calls = [(torch.randn(1, 2, *image),) for image in [(9, 11), (23, 17)]]
    check(lambda x: F.interpolate(x, (4, 5), mode="bilinear", antialias=True), *calls, dynamic=True)


def test_a_fold_is_one_kernel():
    profile = check(lambda x: F.fold(x, 12, 3, padding=1), (torch.randn(2, 27, 144),))
    assert len(profile.launches) == 1


@pytest.mark.cpu
@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
def test_recurrent_layers_train_and_save(kind, tmp_path):
    model, x = (
        kind(4, 6, batch_first=True, bidirectional=kind is torch.nn.LSTM),
        torch.randn(2, 3, 4),
    )
    twin = copy.deepcopy(model)
    model(x)[0].square().sum().backward()
    with torch._dynamo.config.patch(allow_rnn=True), crossfuse.profile() as profile:
        compiled(twin)(x)[0].square().sum().backward()
    assert profile.launches
    torch.testing.assert_close(*([w.grad for w in m.parameters()] for m in (twin, model)))
    crossfuse.save(torch.export.export(model, (x,)), tmp_path / "model.xfm")
    saved = crossfuse.load(tmp_path / "model.xfm")(x.numpy())
    torch.testing.assert_close(torch.from_dlpack(saved[0]), model(x)[0])
