"""Seeded programs against eager. `python -m program_fuzzer SEED`, in this folder, repeats one."""

import pytest
from harness import DEVICE
from program_fuzzer import disagreement, generate

pytestmark = pytest.mark.cpu


def problem(seed):
    return disagreement(generate(seed), options={"device": DEVICE})


@pytest.mark.parametrize(
    "seeds",
    [
        range(60),
        *(pytest.param(range(n, n + 500), marks=pytest.mark.full) for n in range(0, 5000, 500)),
    ],
    ids=str,
)
def test_programs_agree_with_eager(seeds):
    for seed in seeds:
        if found := problem(seed):
            pytest.fail(f"{generate(seed)}{found}")
