"""Results whose sizes depend on the data, `fake`, and results that are written arguments."""

import pytest
import torch

from op_builder import OpBuilderError, options
from tests.support import kernel_op, needs_stable_abi, unique_name

pytestmark = [pytest.mark.core, needs_stable_abi]
SOURCE = """
void ones(TensorView, TensorView out) { for (int64_t i = 0; i < out.numel(); ++i) out.data<float>()[i] = 1; }
Tensor positives(TensorView x) {
  int64_t count = 0;
  for (int64_t i = 0; i < x.numel(); ++i) count += x.data<float>()[i] > 0;
  Tensor out = empty({count}, DType::Int64, x);
  for (int64_t i = 0, at = 0; i < x.numel(); ++i) if (x.data<float>()[i] > 0) out.data<int64_t>()[at++] = i;
  return out;
}
void bump(TensorView x) { *x.data<float>() += 1; }
void bump_and_copy(TensorView x, TensorView out) { *out.data<float>() = *x.data<float>() += 1; }
static int64_t calls = 0;
int64_t count() { return calls; }
void note() { ++calls; }
"""
SCHEMAS = [
    "ones(Tensor x) -> Tensor",
    "positives(Tensor x) -> Tensor",
    "bump(Tensor(a!) x) -> Tensor(a!)",
    "bump_and_copy(Tensor(a!) x) -> (Tensor, Tensor(a!))",
    "count() -> int",
    "note() -> ()",
]
INPUTS = [torch.tensor([1.0, -1, 2]), torch.tensor([1.0, 1, 2])]


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")

    def make(**hooks):
        torch.compiler.reset()
        with options.override(cache_dir=folder):
            return kernel_op(SOURCE, *SCHEMAS, name="tracing", NAMESPACE=unique_name(), **hooks).load()

    return make


def traced(function):
    module = type("Traced", (torch.nn.Module,), {"forward": lambda self, x: function(x)})()
    exported = torch.export.export(module, (INPUTS[0].clone(),))
    return (
        function,
        torch.compile(function, backend="aot_eager", fullgraph=True),
        exported.module(),
        exported.run_decompositions({}).module(),
    )


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        (lambda x: (x > 0).sum().item(), [2, 3]),
        (lambda x: 2 * (x > 0).sum().item() + 1, [5, 7]),
        (lambda x: x[x > 0].shape[0] + x[x > 1].shape[0], [3, 4]),
    ],
)
def test_outputs_may_size_a_result_by_the_data(load, size, expected):
    ops = load(outputs=lambda self, op, x: x.new_empty(size(x)))
    for function in traced(lambda x: ops.ones(x).sum()):
        assert [function(x).item() for x in INPUTS] == expected


def dynamic(x):
    return x.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


@pytest.mark.parametrize("how", ["hook", "register_fake"])
def test_fake_describes_what_cpp_allocates(load, how):
    ops = load(fake=lambda self, op, x: dynamic(x) if how == "hook" else x)
    if how == "register_fake":
        torch.library.register_fake(ops.positives.default, dynamic)
    for function in traced(lambda x: ops.positives(x) + 1):
        assert [function(x).tolist() for x in INPUTS] == [[1, 3], [1, 2, 3]]


@pytest.mark.parametrize(
    ("returned", "problem"),
    [
        (lambda x: 3, r"returned \(int\), but the schema's new results are \(Tensor\)"),
        (lambda x: x[:1], "shares memory"),
    ],
)
def test_a_fake_that_disagrees_with_the_schema_is_named(load, returned, problem):
    ops = load(fake=lambda self, op, x: returned(x))
    with (
        torch._subclasses.FakeTensorMode(),
        pytest.raises(OpBuilderError, match=rf"fake\('positives', ...\).*{problem}"),
    ):
        ops.positives(torch.ones(2))


def test_an_op_that_cannot_be_traced_breaks_the_graph_and_is_never_dropped_or_baked_in(load):
    ops = load()

    @torch.compile(backend="aot_eager")
    def function(x):
        ops.note()
        return ops.positives(x) * 0 + ops.count()

    before = ops.count()
    assert [function(x).tolist() for x in INPUTS] == [[before + 1] * 2, [before + 2] * 3]
    with pytest.raises(OpBuilderError, match=r"give its builder a fake\(\)"):
        ops.positives(torch.ones(2, device="meta"))


def test_a_result_that_is_a_written_argument_is_that_tensor_in_graphs_too(load):
    ops = load(outputs=lambda self, op, x: x.new_empty(1))

    def twice(x):
        copy, same = ops.bump_and_copy(ops.bump(x))
        return same.mul_(2).sum() + copy

    assert ops.bump(x := torch.zeros(1)) is x and ops.bump_and_copy.default._op(x)[1] is x
    for function in traced(twice):
        assert function(x := INPUTS[0].clone()).item() == 11 and x.tolist() == [6, -2, 4]


def test_a_users_kernel_and_fake_serve_in_graphs_for_such_an_op(load):
    ops = load()
    torch.library.register_kernel(ops.bump_and_copy.default, "cpu", lambda x: (x.new_full((4,), 9), x.add_(5)))
    torch.library.register_fake(ops.bump_and_copy.default, lambda x: (x.new_empty(4), x))
    compiled = torch.compile(lambda x: ops.bump_and_copy(x)[0].sum(), backend="aot_eager", fullgraph=True)
    assert compiled(x := torch.zeros(1)) == 36 and x.item() == 5
