// Teams of 32 lanes for CUDA and ROCm. A 64-lane wavefront holds two teams, which never see each other's
// values.
#pragma once

#include <op_builder/tensor.h>

namespace gpu {

constexpr int kTeam = 32;

#if defined(__HIP__)
template <class T>
__device__ inline T from_lane(T value, int lane) {
  return __shfl(value, lane, kTeam);
}
__device__ inline float from_partner(float value, int bit) { return __shfl_xor(value, bit, kTeam); }
__device__ inline uint32_t lanes_where(bool holds) {
  return static_cast<uint32_t>(__ballot(holds) >> (__lane_id() & kTeam));
}
#else
template <class T>
__device__ inline T from_lane(T value, int lane) {
  return __shfl_sync(~0u, value, lane);
}
__device__ inline float from_partner(float value, int bit) { return __shfl_xor_sync(~0u, value, bit); }
__device__ inline uint32_t lanes_where(bool holds) { return __ballot_sync(~0u, holds); }
#endif

// N values that move together, 16 bytes at a time.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T at[N];
};

// For values that are not read again: they are the first to leave the cache.
template <class T, int N>
__device__ inline Pack<T, N> load_once(const Pack<T, N>* from) {
#if !defined(__HIP__)
  if constexpr (sizeof *from == sizeof(uint4)) {
    const uint4 bits = __ldcs(reinterpret_cast<const uint4*>(from));
    Pack<T, N> values;
    memcpy(&values, &bits, sizeof bits);
    return values;
  }
#endif
  return *from;
}

__device__ inline float sum_over_lanes(int lanes, float value) {
#pragma unroll
  for (int bit = kTeam / 2; bit > 0; bit /= 2) {
    if (bit < lanes) value += from_partner(value, bit);
  }
  return value;
}

// The sum over each run of consecutive `threads`, a power of two. The whole block calls this. Two calls with
// one kSlot need a barrier between them, such as that of a call with another slot.
template <int kSlot = 0>
__device__ inline float sum_over(int threads, float value) {
  value = sum_over_lanes(threads, value);
  if (threads <= kTeam) return value;
  __shared__ float sums[1024 / kTeam];
  const int teams = threads / kTeam, team = threadIdx.x / kTeam;
  if (threadIdx.x % kTeam == 0) sums[team] = value;
  __syncthreads();
  return sum_over_lanes(teams, sums[(team & -teams) + (threadIdx.x & (teams - 1))]);
}

template <class... Pointers>
OP_BUILDER_HOST_DEVICE inline bool are_aligned(size_t bytes, Pointers... pointers) {
  return (reinterpret_cast<uintptr_t>(pointers) | ...) % bytes == 0;
}

}  // namespace gpu
