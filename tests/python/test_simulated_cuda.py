"""Runs other tests again on the CUDA simulator, each time in a process of its own."""

import json
import os
import subprocess
import sys

import pytest
from conftest import ROOT

from crossfuse._devices import PREFIX

pytestmark = [
    pytest.mark.cpu,
    pytest.mark.skipif(
        not (PREFIX / "lib/crossfuse/plugins/crossfuse_cuda.so").exists(),
        reason="the CUDA plugin was not built",
    ),
]

PYTEST = ["-m", "pytest", "-q", "-p", "no:cacheprovider"]


def simulate(*arguments, program=sys.executable, statuses=(0,), **variables):
    result = subprocess.run(
        [ROOT / "scripts/simulate", "cuda", program, *arguments],
        cwd=ROOT / "tests/python",
        env={**os.environ, **variables},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode in statuses, result.stdout + result.stderr
    return result.stdout + result.stderr


def on_cuda_tensors(*arguments, **variables):
    if not sys.modules["torch"].version.cuda:
        pytest.skip("needs PyTorch's CUDA build")
    path = [str(ROOT / "simulators/cuda/runtime"), *sys.path]
    variables |= {"PYTHONPATH": os.pathsep.join(path), "CROSSFUSE_SIMULATE_CUDA_DEVICES": "2"}
    simulate(*PYTEST, "-psimulated_torch", *arguments, CROSSFUSE_TEST_TENSORS="cuda", **variables)


def test_fusions_offload_to_simulated_cuda():
    simulate(*PYTEST, "test_fusion.py", CROSSFUSE_TEST_DEVICE="cuda:0")


@pytest.mark.full
def test_lengths_share_few_variants_on_simulated_cuda():
    lengths = ["--full", "test_dynamic.py", "-k", "200_lengths"]
    simulate(*PYTEST, *lengths, CROSSFUSE_TEST_DEVICE="cuda:0")


@pytest.mark.full
def test_training_steps_and_random_ops_on_cuda_tensors():
    # The others compare with kernels of PyTorch's that the CPU's do not stand in for.
    chosen = "not (convolution or optimizer)"
    on_cuda_tensors("test_training.py", "test_shortcuts.py", "-k", chosen)


def test_cuda_tensors_on_borrowed_memory_and_streams():
    on_cuda_tensors("test_borrowed_cuda.py", "test_replay.py")


def test_decoding_and_attention_by_the_counters(tmp_path, pytestconfig):
    on_cuda_tensors(
        "test_gpu_products.py",
        *["--full"] * pytestconfig.getoption("--full"),
        CROSSFUSE_SIMULATE_PROFILE=str(tmp_path / "counters"),
        CROSSFUSE_SIMULATE_CUDA_ARCH="86",
        CROSSFUSE_SIMULATE_CUDA_SMS="8",
        PYTORCH_NO_CUDA_MEMORY_CACHING="1",
    )


def test_a_bad_index_fails_pytorchs_next_synchronization_and_is_printed():
    if not sys.modules["torch"].version.cuda:
        pytest.skip("needs PyTorch's CUDA build")
    ways = ["last_call", "own_graph", "cuda_graphs", "replay"]
    path = os.pathsep.join([str(ROOT / "simulators/cuda/runtime"), *sys.path])
    text = simulate("bad_index.py", *ways, PYTHONPATH=path, CROSSFUSE_SIMULATE_CUDA_DEVICES="4")
    for gpu, way in enumerate(ways):
        assert f"{way} raised" in text
        assert f"index: index {-9 - gpu} is out of range for size 8, at bad_index.py:16" in text


def test_the_traffic_table_counts_a_sample_at_gpu_size(tmp_path):
    if not sys.modules["torch"].version.cuda:
        pytest.skip("needs PyTorch's CUDA build")
    table = tmp_path / "table.json"
    options = ["-k", "transpose", "--sample", "50000", "--json", table]
    assert "no times" in simulate(ROOT / "benchmarks/traffic.py", *options, statuses=(0, 1))
    (row,) = json.loads(table.read_text())["rows"]
    assert row["least_bytes"] == 3 * 16384 * 4096 * 2
    assert row["traffic"] == pytest.approx(1, abs=0.05)
    assert all(k["counted_blocks"] < k["blocks"] / 10 for k in row["kernels"])


def test_bench_shows_counters_and_no_times(tmp_path):
    (tmp_path / "g.xf").write_text("crossfuse 1\nx = input f32[65536]\noutput exp(x)\n")
    options = ["--device", "cuda:0", "--json", tmp_path / "bench.json"]
    text = simulate("bench", tmp_path / "g.xf", *options, program=PREFIX / "bin/crossfuse")
    assert "nothing is timed" in text
    (run,) = json.loads((tmp_path / "bench.json").read_text())["runs"]
    assert not [key for key in run if "seconds" in key]
    (kernel,) = run["counters"]
    assert kernel["read"]["sectors"] == kernel["written"]["sectors"] == 65536 * 4 / 32
    assert kernel["registers"] > 0
