"""Small device ops."""

import op_builder
from tests.support import define, unique_name

AXPY = """
template <class Element>
__global__ void axpy(Element* y, const Element* x, float a, long count) {
  const long i = blockIdx.x * long(blockDim.x) + threadIdx.x;
  if (i < count) y[i] = float(y[i]) + a * float(x[i]);
}
"""


def launch_axpy(self, op, kernels, y, x, a):
    kernels.axpy(y, x, a, y.numel(), grid=(y.numel() + 63) // 64, block=64)


def device_op(source, kernels, *schemas, base=op_builder.CUDAOpBuilder, name=None, root=None, **members):
    usual = {
        "generated_sources": {"op.cu": source} if source else {},
        "device_kernels": kernels,
        "schemas": schemas or ["axpy(Tensor(a!) y, Tensor x, float a) -> ()"],
        "launch": launch_axpy,
        "default_targets": "9.0",
    }
    return define(base, name or unique_name(), root, **{**usual, **members})


def axpy(source=AXPY, **members):
    return device_op(source, {"axpy": "axpy<float>"}, **members)


def kernels_of(source, names, anywhere, **members):
    """What `launch` is given for the device of the tensor `anywhere`."""
    given = []
    device_op(
        source, names, "take(Tensor x) -> ()", launch=lambda self, op, kernels, x: given.append(kernels), **members
    ).load().take(anywhere)
    return given[0]
