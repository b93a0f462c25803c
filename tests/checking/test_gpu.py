"""CUDA kernels with one planted fault each. Without a GPU they are only compiled."""

import re
from pathlib import Path

import pytest
import torch

import op_builder
from op_builder import check, options
from tests.checking.support import data, failures_of, statuses, text, twice
from tests.support import define, needs_stable_abi, require_toolchain, run_python, unique_name

pytestmark = needs_stable_abi
SOURCE = Path(__file__).with_name("faults.cu")


def builder():
    schemas = [f"{name}(Tensor x) -> Tensor" for name in re.findall(r"^void (\w+)\(", SOURCE.read_text(), re.MULTILINE)]
    return define(
        op_builder.CUDAOpBuilder,
        "planted",
        sources=[SOURCE],
        schemas=schemas,
        outputs=lambda self, op, x: x.new_empty(x.shape),
    )


@pytest.fixture(scope="module")
def ops(tmp_path_factory):
    with options.override(cache_dir=tmp_path_factory.mktemp("planted")):
        return builder().load()


@pytest.mark.slow
def test_the_faults_compile():
    require_toolchain("cuda")
    with options.override(targets="9.0"):
        assert b"in_vectors" in Path(builder().build()).read_bytes()


@pytest.mark.gpu
def test_a_right_kernel_passes(ops):
    report = check(ops.right, data(4, 64, device="cuda"), reference=twice)
    rows = "values", "results", "bounds", "repeats", "schema", "sizes", "views", "streams", "graphs"
    assert [row for row in rows if "passed" not in statuses(report, row)] == []


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "rows", "pattern"),
    [
        ("checks_no_index", "sizes", "writes past the end|memory round"),
        ("adds_to_unset_memory", "results", "added to before they are set"),
        ("reads_its_neighbour", "bounds", "memory round the tensors"),
        ("rounds_its_grid_down", "sizes", "never written"),
        ("launches_no_blocks", "sizes", r"has no blocks.*float32\[0, "),
        ("writes_its_input", "schema", "writes to x"),
        ("uses_the_default_stream", "streams graphs", "on a stream that is busy.*another stream"),
        ("clears_on_the_default_stream", "streams graphs", "on a stream that is busy.*another stream"),
        ("leaves_a_stream_unjoined", "streams graphs", "capturing it raises.*unjoined"),
        ("waits_for_its_stream", "graphs", "capturing it raises.*waits for the GPU"),
        ("calls_cuda_malloc", "graphs", "capturing it raises.*cudaMalloc"),
    ],
)
def test_a_planted_fault_is_caught_and_the_gpu_serves_on(ops, name, rows, pattern):
    failures = failures_of(getattr(ops, name), data(4, 64, device="cuda"), reference=twice)
    # Work on another stream races with every check, so others may see it too.
    seen, wanted = {row.check for row in failures}, set(rows.split())
    assert seen >= wanted if "unjoined" in name else seen == wanted
    assert any(re.search(pattern, row.text, re.DOTALL) for row in failures)
    # After a broken capture, torch's generator and allocator would refuse these.
    x = torch.randn(100, device="cuda")
    torch.cuda.empty_cache()
    assert statuses(check(ops.right, x, skip="sizes views time"), "graphs") == ["passed"]


@pytest.mark.gpu
def test_a_fault_that_ends_the_use_of_the_gpu_is_still_reported():
    code = """
    import op_builder, torch
    from tests.checking.test_gpu import builder
    op_builder.check(builder().load().loads_misaligned_vectors, torch.randn(4, 64, device="cuda"))
    """
    report = run_python(code, fails=True).stderr.partition("AssertionError: ")[2]
    assert re.search(r"views +FAILED.*misaligned address.*x is offset.*cannot use the GPU", report, re.DOTALL)


@pytest.mark.gpu
def test_random_numbers_and_pinned_memory_on_the_gpu_raise_no_alarm():
    def noisy(x, on_host):
        assert on_host.is_pinned()
        return torch.nn.functional.dropout(x + on_host.to(x.device, non_blocking=True))

    report = check(noisy, data(64, device="cuda"), data(64).pin_memory(), reference=noisy)
    assert statuses(report, "streams") == statuses(report, "graphs") == ["passed"]
    with_schema = torch.library.custom_op(
        f"{unique_name()}::noisy", noisy, mutates_args=(), schema="(Tensor x, Tensor on_host) -> Tensor"
    )
    assert "pinned" in text(check(with_schema, data(64, device="cuda"), data(64).pin_memory()), "schema")


@pytest.mark.gpu
def test_a_backward_on_the_gpu_is_not_tuned():
    seen = set()

    def backward(ctx, grad):
        seen.add(options.autotune)
        return 2 * grad

    methods = {"forward": staticmethod(lambda ctx, x: 2 * x), "backward": staticmethod(backward)}
    check(type("Twice", (torch.autograd.Function,), methods).apply, data(8, device="cuda").requires_grad_())
    assert seen == {False}


@pytest.mark.gpu
def test_a_reference_for_an_op_in_place_may_answer_on_the_host():
    def doubling(x):
        x.mul_(2)

    report = check(doubling, data(8, device="cuda"), reference=lambda x: 2 * x.cpu().numpy())
    assert statuses(report, "values") == ["passed"]
