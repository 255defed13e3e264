"""Under `autotune`, each product goes the way that was timed as the faster."""

import pytest
import torch
import torch.nn.functional as F
from harness import check, compiled, leaf

import crossfuse
from crossfuse import _native
from crossfuse.pytorch import contests


@pytest.fixture
def races(monkeypatch, tmp_path):
    """Lists the races that are run. With `upset`, the way that the rule rejects is made to win."""
    log, race, question = {"ways": [], "upset": False}, _native.race, contests._Contest._question

    def rigged(device, stream, contestants):
        _, seconds = race(device, stream, contestants)
        assert all(0 < x < 10 for x in seconds)
        log["ways"].append(len(contestants))
        return int(log["upset"]), seconds

    monkeypatch.setattr(_native, "race", rigged)
    # So that no earlier answer is found.
    monkeypatch.setattr(
        contests._Contest, "_question", lambda *x: f"{question(*x)} {tmp_path} {log['upset']}"
    )
    return log


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.full)])
def test_the_winner_runs_and_equal_layers_are_timed_once(races, dynamic):
    def fn(x, first, second):
        return [F.linear(x, weight).relu() for weight in (first, second)]

    args = torch.randn(5, 24), torch.randn(16, 24), torch.randn(16, 24)
    by_rule = check(fn, args, dynamic=dynamic).products[0].generated
    for upset in (False, True):
        races["upset"], before = upset, len(races["ways"])
        for _ in range(2):
            torch.compiler.reset()
            profile = check(fn, args, autotune=True, dynamic=dynamic)
            assert [x.generated for x in profile.products] == [by_rule != upset] * 2
            assert "in the library" in profile.products[0].reason
        assert len(races["ways"]) == before + 1


def test_timing_leaves_no_trace(races):
    def fn(x, weight, total):
        total += F.dropout(x @ weight)
        return total.sum()

    x, weight, results = torch.ones(4, 8), torch.ones(8, 12), []
    for autotune in (False, True):
        torch.manual_seed(0)
        with crossfuse.profile() as profile:
            loss = compiled(fn, autotune=autotune)(x, weight, total := torch.zeros(4, 12))
        results.append((loss, total, torch.rand(3), len(profile.launches)))
    torch.testing.assert_close(*results)
    assert len(races["ways"]) == 1


@pytest.mark.full
def test_both_directions_of_a_training_step_are_timed(races):
    races["upset"] = True
    check(
        lambda x, w: (x @ w).tanh(), (leaf(6, 20), leaf(20, 9)), autotune=True, rtol=1e-4, atol=1e-5
    )
    assert len(races["ways"]) == 3


def test_nothing_is_timed_against_the_users_choice_or_for_deterministic_results(races):
    args = torch.randn(7, 24), torch.randn(24, 16)
    check(torch.mm, args, autotune=True, products="library")
    torch.use_deterministic_algorithms(True)
    try:
        check(torch.mm, args, autotune=True)
    finally:
        torch.use_deterministic_algorithms(False)
    assert not races["ways"]
