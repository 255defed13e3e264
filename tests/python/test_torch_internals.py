"""What is private to PyTorch is used in three modules, and a change to it costs only a shortcut."""

import graphlib
import re
from pathlib import Path

import pytest
from harness import compiled, is_direct, leaf
from torch._functorch._aot_autograd import schemas

import crossfuse
from crossfuse.pytorch import torch_internals as internals
from crossfuse.pytorch.cache import torch_internals as caches
from crossfuse.pytorch.inspection import torch_internals as dynamo

PACKAGE = Path(crossfuse.__file__).resolve().parent
SOURCES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path.read_text()
    for path in PACKAGE.rglob("*.py")
}
# ATen's operators are what is translated, whatever they are called.
OURS = r"\b(self|aten|crossfuse)\._\w+|crossfuse import _\w+|device\._(query|host_memory)"
PRIVATE = r"""(?x) \._[^\W_]\w* | import\ (\w+,\ )*_[^_] | (attr\([^,]+,\ |attrgetter\()f?"_[^_]
    | \.meta(\[|\.\w+\()"(?!val") | \.node\.(expr|hint|shape_env) | py_kernels | fw_metadata"""


def test_private_names_stay_in_their_modules():
    users = {name for name, text in SOURCES.items() if re.search(PRIVATE, re.sub(OURS, "", text))}
    assert users == {internals.__name__, caches.__name__, dynamo.__name__}
    native = "".join(path.read_text() for path in PACKAGE.parent.glob("native/*.cc"))
    assert not re.findall(r'attr\("_[^_]\w*|"torch\._\w+', native)


def test_pytorch_has_every_name():
    assert all(getattr(internals, name) for name in internals.PATHS)
    assert not caches.is_supported() or all(getattr(caches, name) for name in caches.PATHS)


def test_imports_form_no_circle():
    def imports(text):
        for home, names in re.findall(r"from (crossfuse\S*) import (\([^)]*|.*)", text):
            yield from (home, *(f"{home}.{name}" for name in re.findall(r"\w+", names)))

    graphlib.TopologicalSorter({name: imports(text) for name, text in SOURCES.items()}).prepare()


@pytest.mark.parametrize(
    "change", [None, "version", "name", "ViewAndMutationMeta", "InputAliasInfo", "OutputAliasInfo"]
)
def test_a_pytorch_that_differs_gets_no_shortcut(change, monkeypatch):
    def with_new_duty(self, *args, **kwargs):
        initialize(self, *args, **kwargs)
        vars(self)["new_duty"] = 1

    if change == "version":
        monkeypatch.setattr(internals, "TESTED_VERSIONS", ["2.9"])
    elif change == "name":
        monkeypatch.setitem(internals.PATHS, "peek_interpreter_stack", "torch._C._gone.peek")
    elif change:
        initialize = getattr(schemas, change).__init__
        monkeypatch.setattr(getattr(schemas, change), "__init__", with_new_duty)
    run, x = compiled(lambda x: x * 3), leaf(4)
    for _ in range(2):
        (y := run(x)).sum().backward()
    assert (is_direct(y), x.grad.tolist()) == (change is None, [6] * 4)
