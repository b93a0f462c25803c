"""What only a real GPU can show."""

import pytest
import torch

from op_builder import options
from op_builder.accelerator import nvrtc
from tests.device.support import axpy, device_op, kernels_of
from tests.support import require

pytestmark = pytest.mark.gpu


def test_a_launch_is_on_the_current_stream(cuda):
    ops, y, x, stream = axpy().load(), torch.zeros(4, device=cuda), torch.zeros(4, device=cuda), torch.cuda.Stream()
    ops.axpy(y, x, 1.0)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)
        ops.axpy(y, x.fill_(1), 2.0)
        assert y.tolist() == [2] * 4


def test_a_graph_captures_a_first_call_and_a_later_one(cuda):
    ops, y, x, graph = axpy().load(), torch.zeros(4, device=cuda), torch.ones(4, device=cuda), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ops.axpy(y, x, 1.0)
        ops.axpy(y[:0], x[:0], 1.0)
        ops.axpy(y, x, 10.0)
    assert y.tolist() == [0] * 4
    graph.replay()
    graph.replay()
    assert y.tolist() == [22] * 4


def test_inductor_with_cuda_graphs():
    """Triton needs the host's compiler."""
    ops = axpy().load()

    @torch.compile(mode="reduce-overhead", fullgraph=True)
    def function(x):
        ops.axpy(y := x + 1, x, 2.0)
        return y

    for value in range(4):
        assert function(torch.full((100,), float(value), device="cuda")).tolist() == [3 * value + 1] * 100


def test_large_shared_memory_and_clusters(cuda):
    source = """
extern __shared__ int room[];
__global__ void reverse(int* x, int count) {
  for (int i = threadIdx.x; i < count; i += blockDim.x) room[i] = x[i];
  __syncthreads();
  for (int i = threadIdx.x; i < count; i += blockDim.x) x[i] = room[count - 1 - i];
}
#if __CUDA_ARCH__ >= 900
__global__ void neighbour(int* out) {
  __shared__ int own;
  own = blockIdx.x;
  __cluster_barrier_arrive(), __cluster_barrier_wait();
  out[blockIdx.x] = *(int*)__cluster_map_shared_rank(&own, (__clusterRelativeBlockRank() + 1) % __clusterSizeInBlocks());
  __cluster_barrier_arrive(), __cluster_barrier_wait();
}
#endif
"""
    x, has_clusters = torch.arange(15_000, dtype=torch.int32, device=cuda), torch.cuda.get_device_capability() >= (9, 0)
    kernels = kernels_of(source, ["reverse", "neighbour"] if has_clusters else ["reverse"], x)
    for _ in range(3):
        kernels.reverse(x, len(x), grid=1, block=256, shared=4 * len(x))
    assert x.tolist() == list(range(15_000))[::-1]
    for size in (2, 8, 16) if has_clusters else ():
        kernels.neighbour(x, grid=32, block=1, cluster=size)
        assert x[:32].tolist() == [at // size * size + (at + 1) % size for at in range(32)]
    if has_clusters:
        with pytest.raises(RuntimeError, match="Use clusters of up to 8 blocks"):
            kernels.neighbour(x, grid=64, block=1, cluster=64)


def test_the_vendors_types_and_cub(cuda):
    require("cccl" in nvrtc.require().headers, "CCCL's headers")
    source = """#include <cub/block/block_reduce.cuh>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
__global__ void total(const __half* a, const __nv_bfloat16* b, const __nv_fp8_e4m3* c, __half scale, float* out) {
  using Reduce = cub::BlockReduce<float, 128>;
  __shared__ Reduce::TempStorage room;
  const float sum = Reduce(room).Sum(float(a[threadIdx.x]) + float(b[threadIdx.x]) + float(c[threadIdx.x]));
  if (threadIdx.x == 0) *out = sum * float(scale);
}"""

    def launch(self, op, kernels, x, out):
        kernels.total(x.half(), x.bfloat16(), x.to(torch.float8_e4m3fn), 0.5, out, grid=1, block=128)

    builder = device_op(
        source, ["total"], "total(Tensor x) -> Tensor", launch=launch, outputs=lambda self, op, x: x.new_empty(())
    )
    x = torch.arange(128.0, device=cuda) % 8
    assert builder.load().total(x) == 1.5 * x.sum()


def test_the_driver_compiles_ptx_for_a_newer_gpu(cuda):
    with options.override(targets="7.5+PTX"):
        axpy().load().axpy(y := torch.ones(3, device=cuda), y, 2.0)
    assert y.tolist() == [3] * 3


def test_the_op_runs_on_its_tensors_gpu(cuda):
    ops, last = axpy().load(), f"cuda:{torch.cuda.device_count() - 1}"
    for device in (cuda, last, cuda):
        ops.axpy(y := torch.ones(3, device=device), y, 2.0)
        assert y.tolist() == [3] * 3 and torch.cuda.current_device() == 0
    with pytest.raises(RuntimeError, match="argument 1 .* is on cpu"):
        ops.axpy(y.cpu(), y, 2.0)
