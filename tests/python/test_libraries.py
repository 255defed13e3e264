"""The examples for other libraries run compiled, and give the results that they give in eager."""

import os
import runpy
from unittest import mock

import pytest
import torch
from conftest import ROOT
from torch._dynamo.utils import counters

import crossfuse

pytestmark = [pytest.mark.cpu, pytest.mark.full]


@pytest.fixture(autouse=True)
def own_environment(tmp_path, monkeypatch):
    """The libraries leave settings in the environment, and Lightning could leave files."""
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ, HF_HUB_OFFLINE="1"):
        counters.clear()
        yield


def example(name):
    return runpy.run_path(ROOT / "examples/libraries" / f"{name}.py")


@pytest.mark.parametrize(
    ("name", "library", "most_graphs"),
    [
        ("train_with_trainer", "accelerate", 1),
        ("generate_with_static_cache", "transformers", 2),
        ("embed_sentences", "sentence_transformers", 2),
        ("sample_with_diffusers", "diffusers", 1),
        ("train_with_lightning", "lightning", 4),  # `self.log` breaks the graph.
    ],
)
def test_an_example(name, library, most_graphs):
    pytest.importorskip(library)
    main = example(name)["main"]
    with crossfuse.profile() as profile:
        result = main()
    assert profile.launches
    assert not profile.fallbacks
    assert counters["stats"]["unique_graphs"] <= most_graphs
    torch.testing.assert_close(result, main(compiled=False), rtol=1e-3, atol=1e-4)


def test_generate_takes_the_backend_in_its_compile_config():
    transformers = pytest.importorskip("transformers")
    script = example("generate_with_static_cache")
    config = transformers.CompileConfig(backend="crossfuse", fullgraph=True)
    config._compile_all_devices = True  # Otherwise it compiles only on an accelerator.
    with crossfuse.profile() as profile:
        tokens = script["tiny_model"]().generate(
            torch.tensor([[5, 17, 42, 8]]),
            max_new_tokens=12,
            do_sample=False,
            cache_implementation="static",
            compile_config=config,
        )
    assert (bool(profile.launches), counters["stats"]["unique_graphs"]) == (True, 1)
    assert torch.equal(tokens, script["main"](compiled=False))


def test_trainer_still_refuses_the_name(tmp_path):
    """When this fails, the example and the guide can use `torch_compile_backend`."""
    pytest.importorskip("accelerate")
    transformers = pytest.importorskip("transformers")
    with pytest.raises(ValueError, match="is not a valid DynamoBackend"):
        arguments = transformers.TrainingArguments(tmp_path, torch_compile_backend="crossfuse")
        transformers.Trainer(torch.nn.Linear(1, 1), arguments)
