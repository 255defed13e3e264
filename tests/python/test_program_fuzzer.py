"""Seeded programs against eager. `python -m program_fuzzer SEED`, in this folder, repeats one."""

import pytest
from harness import DEVICE
from program_fuzzer import disagreement, generate

pytestmark = pytest.mark.cpu

QUICK_SEEDS = range(60)


def problem(seed):
    return disagreement(generate(seed), options={"device": DEVICE})


@pytest.mark.parametrize(
    "seeds",
    [
        QUICK_SEEDS,
        *(pytest.param(range(n, n + 500), marks=pytest.mark.full) for n in range(0, 5000, 500)),
    ],
    ids=str,
)
def test_programs_agree_with_eager(seeds):
    for seed in seeds:
        if found := problem(seed):
            pytest.fail(f"{generate(seed)}{found}")


@pytest.mark.full
@pytest.mark.parametrize(
    ("safeguard", "nothing"),
    [
        pytest.param("trace.saved.Saved.copy_unprotected", lambda *_: None, id="updated buffer"),
        pytest.param("trace.watch.Watch._is_irregular", lambda *_: None, id="write through unfold"),
        pytest.param("run.overlap.guarded", lambda x: x.function, id="overlapping inputs"),
    ],
)
def test_the_quick_seeds_notice_a_missing_safeguard(monkeypatch, safeguard, nothing):
    monkeypatch.setattr(f"crossfuse.pytorch.{safeguard}", nothing)
    assert any(map(problem, QUICK_SEEDS))
