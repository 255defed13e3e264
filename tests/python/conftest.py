import os
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
os.environ.setdefault("CROSSFUSE_CACHE_DIR", str(ROOT / "build" / "dev" / "cache"))


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch._dynamo.config.patch(capture_scalar_outputs=True, recompile_limit=32):
        yield
