"""Branches, library calls between fused kernels, and turning the compiler on and off."""

import pytest
import torch
import torch.nn.functional as F
from harness import check, compiled, leaf

import crossfuse


def launches(fn, *args):
    with crossfuse.profile() as profile:
        fn(*args)
    return len(profile.launches)


def test_each_side_of_a_branch_is_fused_when_it_is_first_taken():
    def program(x, weight, bias, project):
        x = x + 1.0
        return (F.linear(x, weight, bias) + 1.0).relu() if project else (x.sum() + 2.0).relu()

    args = leaf(4, 3), leaf(8, 3), leaf(8)
    assert len(check(program, (*args, True), (*args, False)).launches) == 1
    assert len(check(program, (*args, True)).launches) == 2


def test_what_follows_a_linear_layer_or_a_convolution_is_fused():
    def program(x, weight, bias, image, kernel):
        convolved = F.conv2d(image, kernel, bias).relu(), F.conv2d(image, kernel).relu()
        return F.linear(x, weight, bias).relu(), convolved, F.linear(x, weight[0]).relu()

    shapes = (2, 4, 3), (6, 3), (6,), (2, 5, 4, 4), (6, 5, 2, 2)
    profile = check(program, tuple(map(torch.randn, shapes)))
    assert 1 <= len(profile.launches) <= 4
    assert profile.fallbacks == []


def test_a_vector_weight_takes_a_bias_of_another_type_only_if_eager_does():
    def program(x, weight, bias):
        return F.linear(x, weight, bias).relu()

    args = torch.randn(2, 5, 5).half(), torch.randn(5).half(), torch.randn(5)
    try:
        program(*args)
    except RuntimeError:
        with pytest.raises(RuntimeError, match=r"dtype|linear"):
            compiled(program)(*args)
    else:
        check(program, args)


def test_compiling_can_be_switched_off_and_on_in_nested_scopes():
    run, x = compiled(lambda x: x * x + 2.0), torch.randn(4, 8)
    counts = [launches(run, x)]
    with torch.compiler.set_stance("force_eager"):
        counts.append(launches(run, x))
        with torch.compiler.set_stance("default"):
            counts.append(launches(run, x))
        counts.append(launches(run, x))
    assert [*counts, launches(run, x)] == [1, 0, 1, 0, 1]


@pytest.mark.parametrize(("backend", "count"), [("crossfuse", 1), ("eager", 0)])
def test_the_backend_is_registered_and_runs_only_where_it_is_named(backend, count):
    assert "crossfuse" in torch.compiler.list_backends()
    assert launches(torch.compile(lambda x: x * x + 3.0, backend=backend), torch.ones(4)) == count
