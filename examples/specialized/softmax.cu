// T and WIDTH come from specialize(). Knowing the width lets a warp keep its row in registers.
#include <op_builder/tensor.h>

constexpr int kWarp = 32, kRowsPerBlock = 4, kPerLane = (WIDTH + kWarp - 1) / kWarp;

template <class Combine>
__device__ float across_warp(float value, Combine combine) {
  for (int step = kWarp / 2; step; step /= 2) value = combine(value, __shfl_xor_sync(~0u, value, step));
  return value;
}

__device__ float warp_sum(float value) {
  return across_warp(value, [](float a, float b) { return a + b; });
}

__device__ int64_t own_row() { return blockIdx.x * int64_t{kRowsPerBlock} + threadIdx.y; }

__global__ void forward_rows(const T* x, T* y, int64_t rows) {
  if (own_row() >= rows) return;
  const int64_t start = own_row() * WIDTH;
  float values[kPerLane], largest = -INFINITY, sum = 0;
  for (int at = 0; at < kPerLane; ++at) {
    const int column = at * kWarp + threadIdx.x;
    values[at] = column < WIDTH ? static_cast<float>(x[start + column]) : -INFINITY;
    largest = fmaxf(largest, values[at]);
  }
  largest = across_warp(largest, [](float a, float b) { return fmaxf(a, b); });
  for (float& value : values) {
    value = expf(value - largest);
    sum += value;
  }
  sum = warp_sum(sum);
  for (int at = 0; at < kPerLane; ++at) {
    const int column = at * kWarp + threadIdx.x;
    if (column < WIDTH) y[start + column] = static_cast<T>(values[at] / sum);
  }
}

__global__ void backward_rows(const T* grad, const T* y, T* out, int64_t rows) {
  if (own_row() >= rows) return;
  const int64_t start = own_row() * WIDTH;
  float dot = 0;
  for (int64_t i = start + threadIdx.x; i < start + WIDTH; i += kWarp) {
    dot += static_cast<float>(grad[i]) * static_cast<float>(y[i]);
  }
  dot = warp_sum(dot);
  for (int64_t i = start + threadIdx.x; i < start + WIDTH; i += kWarp) {
    out[i] = static_cast<T>(static_cast<float>(y[i]) * (static_cast<float>(grad[i]) - dot));
  }
}

template <class Kernel, class... Pointers>
void for_rows(Kernel kernel, op_builder::TensorView x, Pointers... pointers) {
  if (x.numel() == 0) return;
  const int64_t rows = x.numel() / WIDTH, blocks = (rows + kRowsPerBlock - 1) / kRowsPerBlock;
  kernel<<<blocks, dim3(kWarp, kRowsPerBlock), 0, op_builder::stream(x)>>>(pointers..., rows);
}

#include "softmax.h"
