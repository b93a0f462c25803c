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

// N values that move in one load or store.
template <class T, int N>
struct alignas(sizeof(T) * N) Pack {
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

// The sum over each run of kThreads consecutive threads. The whole block calls this; at most once between
// barriers.
template <int kThreads>
__device__ inline float sum_over(float value) {
  for (int bit = (kThreads < kTeam ? kThreads : kTeam) / 2; bit > 0; bit /= 2)
    value += from_partner(value, bit);
  if constexpr (kThreads > kTeam) {
    constexpr int kTeams = kThreads / kTeam;
    __shared__ float sums[1024 / kTeam];
    if (threadIdx.x % kTeam == 0) sums[threadIdx.x / kTeam] = value;
    __syncthreads();
    value = sum_over<kTeams>(sums[threadIdx.x / kThreads * kTeams + threadIdx.x % kTeams]);
  }
  return value;
}

OP_BUILDER_HOST_DEVICE inline bool is_aligned(const void* pointer, size_t bytes) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

}  // namespace gpu
