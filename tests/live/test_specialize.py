"""One op name, and a binary for each set of macros."""

import pytest
import torch

import op_builder
from op_builder import OpBuilderError, OpBuilderWarning, options, tuning
from op_builder.build.binding import specialization
from op_builder.builders import shipping
from op_builder.live import specializing
from tests.support import kernel_op, needs_stable_abi

pytestmark = [pytest.mark.core, needs_stable_abi]
SOURCE = """
#include <array>
template <class T, int Width> T sum(const T* x) { T all = 0; for (int i = 0; i < Width; ++i) all += x[i]; return all; }
void total(TensorView x, TensorView out) { *out.data<T>() = sum<T, N>(x.data<T>()); }
"""


def total(source=SOURCE, **hooks):
    usual = {
        "specialize": lambda self, op, x: {"T": x.dtype, "N": x.size(-1)},
        "outputs": lambda self, op, x: x.new_empty(()),
        "setup_context": lambda self, op, ctx, inputs, output: setattr(ctx, "shape", inputs[0].shape),
        "backward": lambda self, op, ctx, grad: grad.expand(ctx.shape),
    }
    return kernel_op(source, "total(Tensor x) -> Tensor", **{**usual, **hooks})


def test_each_set_builds_once_at_its_first_call_also_in_a_whole_graph_with_one_backward(capsys):
    ops = total().load()
    assert "building" not in capsys.readouterr().err
    compiled = torch.compile(lambda x: 2 * ops.total(x), backend="aot_eager", fullgraph=True, dynamic=True)
    for function, factor in ((compiled, 2), (ops.total, 1)):
        for width, dtype in ((2, torch.float32), (3, torch.float32), (3, torch.bfloat16)):
            (result := function(x := torch.ones(width, dtype=dtype, requires_grad=True))).backward()
            assert (result.item(), result.dtype, x.grad.tolist()) == (factor * width, dtype, [factor] * width)
    assert capsys.readouterr().err.count("building") == 3


def test_values_that_python_takes_for_equal_are_different_sets():
    source = "double get(Scalar) { return __builtin_copysign(V / 2, V); }"
    ops = kernel_op(source, "get(Scalar v) -> float", specialize=lambda self, op, v: {"V": v}).load()
    assert [repr(ops.get(v)) for v in (1, 1.0, 1, 0.0, -0.0)] == ["0.0", "0.5", "0.0", "0.0", "-0.0"]


def test_sets_that_compile_to_the_same_bytes_have_their_own_statics():
    source = "int64_t count(int64_t) { static int64_t calls; return ++calls; }"
    ops = kernel_op(source, "count(int which) -> int", specialize=lambda self, op, which: {"UNUSED": which}).load()
    assert [ops.count(which) for which in (0, 0, 1, 0, 1)] == [1, 2, 1, 3, 2]


def test_listed_sets_are_what_is_built_shipped_and_explained():
    builder = total(specializations=[{"T": torch.float32, "N": n} for n in (2, 3, 2)])
    assert builder.build().exists() and builder.explain().count("comes from cache") == 2
    assert "with N=3 T=float" in builder.explain() and len(shipping.build([builder])[0].entries) == 2
    with options.override(jit=False):
        assert builder.load().total(torch.ones(3)).item() == 3
        with pytest.raises(op_builder.Unavailable, match="compiling is off"):
            builder.load().total(torch.ones(4))
        with pytest.raises(op_builder.Unavailable, match=r"(?s)for other dtypes.*needs N=3 T=double, which its spec"):
            builder.load().total(torch.ones(3, dtype=torch.float64))
    assert "at its first call" in total().explain()
    with pytest.raises(OpBuilderError, match=r"no specializations\(\).*op-builder record"):
        total().build()


def test_it_works_together_with_autotune(capsys):
    builder = total(SOURCE.replace("(x.data<T>());", "(x.data<T>()) + (WRONG == N);"))
    tuning.autotune("total", space={"WRONG": [2, 3]}, features=lambda x: {"any": 1}, reference=torch.sum)(type(builder))
    with options.override(bench_repeat=1, bench_warmup=0):
        assert [builder.load().total(torch.ones(width)).item() for width in (2, 3, 2)] == [2, 3, 2]
    assert capsys.readouterr().err.count("tuning total") == 2


def test_a_set_that_does_not_compile_goes_to_the_fallback_and_others_do_not():
    ops = op_builder.lazy(total(SOURCE + "static_assert(N != 3);"), fallback=lambda x: -x.sum())
    with pytest.warns(OpBuilderWarning, match="static assertion"):
        assert [ops.total(torch.ones(width)).item() for width in (3, 2)] == [-3, 2]


@pytest.mark.parametrize("edit", ["edit", "edit_header"])
def test_a_new_set_is_never_built_from_other_sources_than_the_earlier_ones(kernel, edit):
    builder = kernel.builder(specialize=lambda self, op, out: {"EXTRA": 100 * len(out)})
    ops, wide = builder.load(), torch.zeros(2, dtype=torch.int64)
    assert kernel.call(ops) == 111
    getattr(kernel, edit)(2)
    with pytest.raises(OpBuilderError, match=r"has changed since the op was loaded. Call load\(\)"):
        ops.value(wide)
    assert kernel.call(ops) == 111
    builder.load().value(wide)
    assert wide[0] == {"edit": 212, "edit_header": 203}[edit]


def test_a_runaway_is_stopped_and_its_macro_named(monkeypatch):
    monkeypatch.setattr(specializing, "MOST_SETS", 1)
    ops = total(specializations=[{"T": torch.float32, "N": 3}]).load()
    assert [ops.total(torch.ones(width)).item() for width in (2, 3)] == [2, 3]
    with pytest.raises(OpBuilderError, match=r"1 binaries of total, which is the limit.*N has had 2 values"):
        ops.total(torch.ones(4))


@pytest.mark.parametrize(
    "returned",
    [
        {"N": [1]},
        {"N": "1; evil()"},
        {"N": "a\nb"},
        {"N": float("nan")},
        {"N": 2**63},
        {"N": torch.ones(1)},
        {"N": torch.qint8},
        {"A B": 1},
        5,
    ],
)
def test_what_is_not_a_plain_literal_or_dtype_is_refused_before_any_compile(returned, capsys):
    with pytest.raises(OpBuilderError, match=r"specialize\('total', ...\) gave .*expected"):
        total(specialize=lambda self, op, x: returned).load().total(torch.ones(1))
    assert "building" not in capsys.readouterr().err


def test_each_dtype_becomes_the_cpp_type_that_has_that_dtype():
    dtypes = [getattr(torch, name.removeprefix("torch.")) for name in specialization.CPP_TYPES]
    if torch.__version__ < "2.11":  # its stable ABI has no code for these
        dtypes = [each for each in dtypes if each not in (torch.float8_e8m0fnu, torch.float4_e2m1fn_x2)]
    source = f"std::vector<DType> dtypes() {{ return {{{', '.join(f'DTypeOf<T{n}>::value' for n in range(len(dtypes)))}}}; }}"
    macros = {f"T{number}": dtype for number, dtype in enumerate(dtypes)}
    found = kernel_op(source, "dtypes() -> ScalarType[]", specialize=lambda self, op: macros).load().dtypes()
    assert found == dtypes
