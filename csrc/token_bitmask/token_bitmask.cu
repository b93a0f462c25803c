// A team of 32 lanes takes a group of 32 words, which is 1,024 tokens, at a time.
#include "../common/gpu.h"
#include "problem.h"

namespace {

using gpu::kTeam;

constexpr int kThreads = 128;
// With no more words than this to handle, a store for each beats reading and writing the group's vectors.
constexpr int kFewWords = 4;

// Lane j writes token j of each word. This needs no read, no alignment and no unit stride.
template <class Bits>
__device__ void ban_by_word(Bits* logits, int64_t stride, uint32_t bans, uint32_t words, Bits banned) {
  const int lane = threadIdx.x % kTeam;
  for (; words; words &= words - 1) {
    const int word = __ffs(words) - 1;
    if (gpu::from_lane(bans, word) >> lane & 1) logits[(word * 32 + lane) * stride] = banned;
  }
}

// 16 bytes at a time. A vector is read only if it has both kept and banned tokens.
template <class Bits>
__device__ void ban_by_vector(Bits* logits, uint32_t bans, Bits banned) {
  constexpr int kWidth = 16 / sizeof(Bits), kPerWord = 32 / kWidth;
  constexpr uint32_t kAll = (1u << kWidth) - 1;
  using Vector = gpu::Pack<uint32_t, 4>;
  const int lane = threadIdx.x % kTeam;
  const uint32_t fill = sizeof(Bits) == 2 ? banned * 0x10001u : banned;
  Vector* vectors = reinterpret_cast<Vector*>(logits) + lane;
  Vector values[kPerWord] = {};
  uint32_t own[kPerWord];
#pragma unroll
  for (int i = 0; i < kPerWord; ++i) {
    own[i] = gpu::from_lane(bans, (i * kTeam + lane) / kPerWord) >> (lane % kPerWord * kWidth) & kAll;
    if (own[i] && own[i] != kAll) values[i] = vectors[i * kTeam];
  }
#pragma unroll
  for (int i = 0; i < kPerWord; ++i) {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const uint32_t pair = own[i] >> 2 * j;
      const uint32_t chosen =
          sizeof(Bits) == 2 ? ((pair & 1) | (pair & 2) << 15) * 0xffffu : -(own[i] >> j & 1);
      values[i].at[j] = (values[i].at[j] & ~chosen) | (fill & chosen);
    }
    if (own[i]) vectors[i * kTeam] = values[i];
  }
}

template <class Bits, int kGroups>
__global__ void __launch_bounds__(kThreads) apply(const bitmask::Problem<Bits> p) {
  const int64_t first = int64_t{blockIdx.x} * kGroups * kThreads + threadIdx.x / kTeam * kTeam;
  for (int64_t item = blockIdx.y; item < p.count; item += gridDim.y) {
    const uint64_t row = p.row(item);
    if (row >= static_cast<uint64_t>(p.rows)) continue;
    uint32_t bans[kGroups];
#pragma unroll
    for (int g = 0; g < kGroups; ++g) bans[g] = p.bans(row, first + g * kThreads + threadIdx.x % kTeam);
#pragma unroll
    for (int g = 0; g < kGroups; ++g) {
      const uint32_t words = gpu::lanes_where(bans[g] != 0);
      if (!words) continue;
      const int64_t token = (first + g * kThreads) * 32;
      Bits* logits = p.logits + row * p.logits_row + token * p.logits_column;
      // A vector must not reach past the vocabulary, into memory that may be another row's or nobody's.
      const bool is_whole = token + kTeam * 32 <= p.vocab || p.vocab % (16 / sizeof(Bits)) == 0;
      if (__popc(words) > kFewWords && p.logits_column == 1 && is_whole && gpu::is_aligned(logits, 16)) {
        ban_by_vector(logits, bans[g], p.banned);
      } else {
        ban_by_word(logits, p.logits_column, bans[g], words, p.banned);
      }
    }
  }
}

template <int kGroups, class Bits, class Stream>
void launch(const bitmask::Problem<Bits>& p, Stream stream) {
  const int64_t tiles = (p.words + kGroups * kThreads - 1) / (kGroups * kThreads);
  apply<Bits, kGroups><<<dim3(tiles, p.count < 65535 ? p.count : 65535), kThreads, 0, stream>>>(p);
}

}  // namespace

void apply_token_bitmask(op_builder::TensorView logits, op_builder::TensorView mask, int64_t vocab,
                         std::optional<op_builder::TensorView> indices) {
  bitmask::with_problem(logits, mask, vocab, indices, [&](const auto& p) {
    // A small mask needs all the teams that it can get. A large one needs several loads in flight for each.
    if (p.count * p.words < (1 << 21)) {
      launch<1>(p, op_builder::stream(logits));
    } else {
      launch<4>(p, op_builder::stream(logits));
    }
  });
}
