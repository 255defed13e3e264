import os
from pathlib import Path

import pytest
import torch
import torch._functorch.config
from harness import DEFAULTS, TENSORS

ROOT = Path(__file__).parents[2]
os.environ.setdefault("CROSSFUSE_CACHE_DIR", str(ROOT / "build" / "dev" / "cache"))
os.environ.setdefault("POCL_CACHE_DIR", str(ROOT / "build" / "dev" / "pocl"))
os.environ.setdefault("CROSSFUSE_VERIFY", "1")
# Tests change our own rules in ways that no key can see. With CROSSFUSE_TEST_WARM=FOLDER the cache
# is on, so that a second run holds what comes out of it to the same tests.
if folder := os.environ.get("CROSSFUSE_TEST_WARM"):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder
else:
    os.environ["TORCHINDUCTOR_AUTOGRAD_CACHE"] = "0"
    torch._functorch.config.enable_autograd_cache = False
if TENSORS != "cpu":
    torch.set_default_device(TENSORS)
    torch.backends.cudnn.allow_tf32 = False


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch._dynamo.config.patch(capture_scalar_outputs=True, recompile_limit=32):
        yield


@pytest.fixture(params=[True, False], ids=["shortcuts", "wrappers"])
def shortcuts(request, monkeypatch):
    monkeypatch.setitem(DEFAULTS, "shortcuts", request.param)
    return request.param


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the tests marked as full")
    parser.addoption("--update-docs", action="store_true", help="rewrite the docs' stale listings")


def pytest_configure(config):
    config.addinivalue_line("markers", "full: a long test, which runs only with --full")
    config.addinivalue_line("markers", "cpu: skipped if CROSSFUSE_TEST_TENSORS names a GPU")


def pytest_runtest_setup(item):
    if item.get_closest_marker("full") and not item.config.getoption("--full"):
        pytest.skip("needs --full")
    if item.get_closest_marker("cpu") and TENSORS != "cpu":
        pytest.skip("concerns only CPU tensors")
