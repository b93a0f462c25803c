#include <op_builder/tensor.h>

template <class Body>
__global__ void run(int64_t count, Body body) {
  const int64_t i = blockIdx.x * int64_t{blockDim.x} + threadIdx.x;
  if (i < count) body(i);
}

template <class Body>
void for_each(op_builder::TensorView x, Body body) {
  if (x.numel() > 0) run<<<(x.numel() + 255) / 256, 256, 0, op_builder::stream(x)>>>(x.numel(), body);
}

#include "silu.h"
