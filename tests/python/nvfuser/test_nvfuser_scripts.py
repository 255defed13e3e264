"""Whole scripts: the three dialects, layouts, changing sizes, errors and saved cases."""

import logging
import subprocess

import pytest
import torch

import crossfuse
from crossfuse._devices import PREFIX
from crossfuse.errors import InvalidArgumentError, UnsupportedError
from crossfuse.nvfuser import DataType, FusionDefinition


def centre_as_in_2023(fd):
    T0 = fd.define_tensor(symbolic_sizes=[-1, -1], contiguous=[True, True], dtype=DataType.Half)
    T1 = fd.ops.cast(T0, dtype=DataType.Float)
    T2 = fd.ops.sum(T1, axes=[1], keepdim=False, dtype=DataType.Null)
    T3 = fd.ops.reshape(T2, original_shape=[4], new_shape=[4, 1, 1])
    T4 = fd.ops.squeeze(T3, [4, 1, 1], [2])
    T5 = fd.ops.broadcast_in_dim(T4, output_shape=[4, 8], broadcast_dims=[0, 1])
    S6 = fd.define_constant(8.00000)
    fd.add_output(fd.ops.sub(T1, fd.ops.div(T5, S6)))


def centre_as_in_2024(fd):
    T0 = fd.define_tensor(
        shape=[4, 8], contiguity=[True, True], dtype=DataType.Half, stride_order=[1, 0]
    )
    T1 = fd.ops.cast(T0, dtype=DataType.Float)
    T2 = fd.ops.sum(T1, dims=[1], keepdim=False, dtype=DataType.Null)
    S3 = fd.define_scalar(4, dtype=DataType.Int)
    S4 = fd.define_scalar(8, dtype=DataType.Int)
    V5 = fd.define_vector([S3, S4], dtype=DataType.Int)
    T6 = fd.ops.broadcast_in_dim(T2, shape=V5, broadcast_dims=[0])
    S7 = fd.ops.reciprocal(fd.define_scalar(8.00000, dtype=DataType.Double))
    fd.add_output(fd.ops.sub(T1, fd.ops.mul(T6, S7)), stride_order=[1, 0])


def centre_with_direct_bindings(fd):
    tv0 = fd.define_tensor(shape=[-1, 8], contiguity=True, dtype=DataType.Half, is_cpu=False)
    tv1 = fd.ops.cast(tv0, dtype=DataType.Float)
    tv2 = fd.ops.broadcast(fd.ops.sum(tv1, dims=[1], dtype=DataType.Float), [False, True])
    tv3 = fd.ops.expand(tv2, shape=[fd.ops.size(tv0, dim=0), 8])
    fd.add_output(fd.ops.sub(tv1, fd.ops.mul(tv3, 0.125)))


def defined(script):
    with FusionDefinition() as fd:
        script(fd)
    return fd


@pytest.mark.parametrize(
    "script", [centre_as_in_2023, centre_as_in_2024, centre_with_direct_bindings]
)
def test_each_dialect_runs_as_one_launch(script):
    x = torch.randn(4, 8).half()
    with crossfuse.profile() as profile:
        outputs = defined(script).execute([x])
    torch.testing.assert_close(outputs, [x.float() - x.float().mean(1, keepdim=True)])
    assert len(profile.launches) == 1


def test_a_subclass_defines_itself_with_a_vector_input():
    class Reshape(FusionDefinition):
        def definition(self):
            x = self.define_tensor(sizes=[12], strides=[1])
            self.add_output(self.ops.reshape(x, self.define_vector(2)))

    fd, x = Reshape(), torch.randn(12)
    for shape in ([3, 4], [2, 6], [-1, 3]):
        assert torch.equal(fd.execute([x, shape])[0], x.view(shape))


def test_inputs_may_have_any_layout_and_outputs_have_the_one_asked_for():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1, -1], [True, False, True], stride_order=[0, 2, 1])
        y = fd.define_tensor([-1, -1, -1], [None, True, None])
        fd.add_output(x + y)
        fd.add_output(x + y, [0, 2, 1])
        fd.add_output(fd.ops.stride_order(x + y, [1, 0, 2]))
        fd.add_output(fd.ops.sum(y, [0, 2]))
    x, y = torch.randn(3, 4, 5).permute(2, 0, 1)[1:3], torch.randn(3, 1).expand(2, 3, 4)
    outputs = fd.execute([x, y])
    torch.testing.assert_close(outputs, [x + y] * 3 + [y.sum((0, 2))])
    assert [t.stride() for t in outputs[:3]] == [(12, 4, 1), (1, 8, 2), (3, 1, 6)]


def test_an_aliased_output_updates_its_input_and_is_not_returned():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1])
        fd.add_output(fd.ops.permute(x, [1, 0]) + 1.0, alias_input=x)
        fd.add_output(fd.ops.set(x))
    x = torch.randn(5, 5)
    before, version = x.clone(), x._version
    torch.testing.assert_close([*fd.execute([x]), x], [before, before.T + 1])
    assert x._version > version


def test_an_output_that_is_an_updated_input_is_that_input():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1])
        fd.add_output(x)
        fd.add_output(doubled := x * 2.0)
        fd.add_output(doubled, x)
    x = torch.ones(3)
    assert [(t.data_ptr(), t.sum()) for t in fd.execute([x])] == [(x.data_ptr(), 6)] * 2


def test_sizes_may_be_computed_through_floats():
    with FusionDefinition() as fd:
        x, rows = fd.define_tensor([-1]), fd.define_scalar(DataType.Int)
        inexact = fd.ops.signbit(rows) & (x.size(0) % rows != 0)
        columns = x.size(0) * fd.ops.reciprocal(rows) - fd.ops.cast(inexact, DataType.Int)
        margin = fd.ops.cast(rows * 0.7, DataType.Int)
        fd.add_output(fd.ops.pad(fd.ops.reshape(x, [rows, columns]), [0, margin]))
    shapes = [fd.execute([torch.ones(size), rows])[0].shape for size, rows in ((12, 2), (20, 4))]
    assert shapes == [(2, 7), (4, 7)]


def test_a_few_graphs_serve_sizes_that_pass_through_floats(caplog):
    with FusionDefinition() as fd:
        x, rows = fd.define_tensor([-1]), fd.define_scalar(DataType.Int)
        table = fd.ops.reshape(x, [rows, x.size(0) * fd.ops.reciprocal(rows)])
        margin = fd.ops.cast(x.size(0) * -0.0625, DataType.Int)
        fd.add_output(fd.ops.pad(table * 2, [0, margin]))
    with caplog.at_level(logging.DEBUG, "crossfuse"):
        for size, rows in [(4 * n, 4) for n in range(17, 60)] + [(80, 4), (96, 8)]:
            x = torch.randn(size)
            want = (x.view(rows, -1) * 2)[:, : -(size // 16)]
            torch.testing.assert_close(fd.execute([x, rows]), [want])
    assert len(caplog.records) <= 4
    x = torch.randn(4)  # One column, and no margin.
    torch.testing.assert_close(fd.execute([x, 4]), [x.view(4, 1) * 2])


def test_a_size_may_pass_through_a_32_bit_integer(caplog):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1])
        fd.add_output(fd.ops.iota(fd.ops.cast(x.size(0), DataType.Int32)))
    with caplog.at_level(logging.DEBUG, "crossfuse"):
        for n in range(2, 12):
            assert fd.execute([torch.ones(n)])[0].tolist() == list(range(n))
    assert len(caplog.records) == 2


@pytest.mark.cpu
def test_a_definition_keeps_only_its_latest_graphs(caplog):
    with FusionDefinition() as fd:
        fd.add_output(-fd.define_tensor([-1] * 7))
    with caplog.at_level(logging.DEBUG, "crossfuse"):
        for ones in [*range(70), 69, 0]:  # Each set of dims of extent 1 has its own graph.
            x = torch.randn([2 - (ones >> dim & 1) for dim in range(7)], device="cpu")
            assert torch.equal(fd.execute([x], device="reference")[0], -x)
    assert len(caplog.records) == 71


def test_a_few_graphs_serve_all_sizes(caplog):
    with FusionDefinition() as fd:
        x, bias = fd.define_tensor([-1, -1]), fd.define_tensor([-1])
        scale = fd.define_scalar(DataType.Int)
        fd.add_output(fd.ops.sum((x + bias) * scale, [1]))
    with caplog.at_level(logging.DEBUG, "crossfuse"):
        for n in range(2, 30):
            x, bias = torch.randn(n + 40, n), torch.randn(n)
            want = ((x + bias) * -n).sum(1)
            torch.testing.assert_close(fd.execute([x, bias, -n]), [want], atol=1e-3, rtol=0)
    assert len(caplog.records) == 2
    for rows, columns in ((0, 3), (3, 0), (1, 1)):
        x = torch.randn(rows, columns)
        torch.testing.assert_close(fd.execute([x, torch.ones(1), 1]), [(x + 1).sum(1)])


def test_a_computed_size_of_one_broadcasts():
    with FusionDefinition() as fd:
        x, y = fd.define_tensor([-1]), fd.define_tensor([-1])
        fd.add_output(fd.ops.slice(x, [3], [99]) + y)
    for size, other in ((8, 5), (9, 6), (4, 7), (10, 7)):
        x, y = torch.randn(size), torch.randn(other)
        assert torch.equal(fd.execute([x, y])[0], x[3:] + y)


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda fd, x: fd.ops.scaled_mm(x, x), UnsupportedError, "no fd.ops.scaled_mm"),
        (lambda fd, x: fd.sched, UnsupportedError, "no FusionDefinition.sched"),
        (lambda fd, x: fd.ops.erf(x * 1j), UnsupportedError, "fd.ops.erf: .*complex numbers"),
        (lambda fd, x: fd.ops.sum(x, [2]), InvalidArgumentError, "fd.ops.sum: .* no dim 2"),
        (lambda fd, x: fd.ops.sum(x, along=0), InvalidArgumentError, "fd.ops.sum: .*along"),
        (lambda fd, x: fd.ops.add(x), InvalidArgumentError, "fd.ops.add"),
        (lambda fd, x: fd.ops.reshape(x, [5]), InvalidArgumentError, "fd.ops.reshape"),
        (lambda fd, x: fd.ops.squeeze(x, [0]), InvalidArgumentError, "more than one element"),
        (lambda fd, x: fd.ops.matmul(x, x), InvalidArgumentError, "contracted dims differ"),
        (lambda fd, x: fd.add_output(x, -x), InvalidArgumentError, "only a tensor input"),
        (lambda fd, x: FusionDefinition().ops.neg(x), InvalidArgumentError, "another Fusion"),
        (lambda fd, x: fd.execute([torch.ones(2, 3)]), InvalidArgumentError, "no output"),
    ],
)
def test_a_mistake_raises_at_its_line_and_leaves_the_definition_usable(mistake, error, message):
    with FusionDefinition() as fd:
        x = fd.define_tensor([2, 3])
        with pytest.raises(error, match=message):
            mistake(fd, x)
        fd.add_output(x)
    assert fd.execute([torch.ones(2, 3, device="cpu")], device="reference")[0].sum() == 6


@pytest.mark.cpu
def test_inputs_are_checked_on_every_call():
    with FusionDefinition() as fd:
        x, index = fd.define_tensor([-1, 3]), fd.define_tensor([-1], dtype=DataType.Int)
        fd.add_output(fd.ops.index_select(x, index, 0) * fd.define_scalar(DataType.Int))
    x, index = torch.ones(2, 3), torch.tensor([1])
    fd.execute([x, index, 2])
    for inputs, message in [
        ([x, index], "takes 3 inputs, not 2"),
        ([x.T, index, 2], r"input 0 must have the shape \[-1, 3\], not \[3, 2\]"),
        ([x, index.int(), 2], "input 1 must have the type torch.int64"),
        ([x, index, 2.5], "input 2 must be a Python number of type i64"),
        ([x.to_sparse(), index, 2], "input 0 cannot be read"),
    ]:
        with pytest.raises(InvalidArgumentError, match=message):
            fd.execute(inputs)
    with pytest.raises(IndexError):
        fd.execute([x, index + 1, 2])


def noisy_layer(fd):
    x, w = fd.define_tensor([-1, -1]), fd.define_tensor([-1, -1])
    rows, steps = (
        fd.define_tensor([-1], dtype=DataType.Int),
        fd.define_tensor([], dtype=DataType.Int),
    )
    hidden = fd.ops.linear(fd.ops.index_select(x, rows, 0), w)
    fd.add_output(fd.ops.rand_like(hidden) * fd.define_scalar(DataType.Double) + hidden)
    fd.add_output(steps + 1, alias_input=steps)


def noisy_layer_inputs():
    return [torch.randn(8, 6).T, torch.randn(5, 8), torch.tensor([5, 0, 2]), torch.tensor(7), 0.25]


def test_validate_compares_with_the_reference_or_with_given_outputs():
    fd, inputs = defined(noisy_layer), noisy_layer_inputs()
    outputs = fd.validate(inputs)
    assert inputs[3] == 8
    with pytest.raises(AssertionError, match="not close"):
        fd.validate(inputs, [outputs[0] + 1])


def test_a_saved_case_passes_the_conformance_runner(tmp_path):
    path = tmp_path / "layer.xf"
    defined(noisy_layer).save_case(path, noisy_layer_inputs())
    assert "#! input in2 strides=1 fill=integers:0:5" in path.read_text()
    command = [PREFIX / "bin" / "crossfuse", "conformance", path, "--device", "cpu:0"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert (run.returncode, "1 passed" in run.stdout) == (0, True), run.stdout + run.stderr


def test_a_printed_script_defines_the_same_fusion():
    with FusionDefinition() as fd:
        x, rows = fd.define_tensor([-1, 4]), fd.define_tensor([-1], dtype=DataType.Int)
        best, places = fd.ops.topk(fd.ops.index_select(x, rows, 0), 2)
        masked = fd.ops.where(places > 0, best * fd.define_scalar(DataType.Double), -torch.inf)
        fd.add_output(fd.ops.reshape(masked, [x.size(1) - 2, -1]), stride_order=[0, 1])
    inputs = [torch.randn(4, 6).T, torch.tensor([5, 0, 2]), 0.5]
    scope = {}
    exec(fd.repro_script_for(inputs), scope)
    assert scope["inputs"][0].stride() == inputs[0].stride()
    torch.testing.assert_close(scope["outputs"], fd.execute(scope["inputs"]), check_stride=True)
