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

// 16 bytes of a row, and which of its tokens are banned. It is read only if some are and some are not.
template <class Bits>
struct Piece {
  using Vector = gpu::Pack<uint32_t, 4>;
  static constexpr int kWidth = 16 / sizeof(Bits), kPerWord = 32 / kWidth;
  static constexpr uint32_t kAll = (1u << kWidth) - 1;

  Vector* place;
  uint32_t bans;
  Vector values;

  // The `index`-th piece from `logits`, given the bans of its word.
  __device__ void read(Bits* logits, int index, uint32_t word) {
    place = reinterpret_cast<Vector*>(logits) + index;
    bans = word >> (index % kPerWord * kWidth) & kAll;
    values = {};
    if (bans && bans != kAll) values = *place;
  }

  __device__ void write(Bits banned) {
    const uint32_t fill = sizeof(Bits) == 2 ? banned * 0x10001u : banned;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const uint32_t pair = bans >> 2 * j;
      const uint32_t chosen =
          sizeof(Bits) == 2 ? ((pair & 1) | (pair & 2) << 15) * 0xffffu : -(bans >> j & 1);
      values.at[j] = (values.at[j] & ~chosen) | (fill & chosen);
    }
    if (bans) *place = values;
  }
};

template <class Bits>
__device__ void ban_by_vector(Bits* logits, uint32_t bans, Bits banned) {
  constexpr int kPerWord = Piece<Bits>::kPerWord;
  Piece<Bits> pieces[kPerWord];
#pragma unroll
  for (int i = 0; i < kPerWord; ++i) {
    const int index = i * kTeam + threadIdx.x % kTeam;
    pieces[i].read(logits, index, gpu::from_lane(bans, index / kPerWord));
  }
#pragma unroll
  for (int i = 0; i < kPerWord; ++i) pieces[i].write(banned);
}

// For a few rows, where latency is all that counts: one piece for each thread, and the least code on the way
// to it.
template <class Bits>
__global__ void __launch_bounds__(2 * kThreads) apply_to_few(const bitmask::Problem<Bits> p) {
  const int index = blockIdx.x * 2 * kThreads + threadIdx.x;
  const uint64_t row = p.row(blockIdx.y);
  if (row >= static_cast<uint64_t>(p.rows) || index * Piece<Bits>::kWidth >= p.vocab) return;
  Piece<Bits> piece;
  piece.read(p.logits + row * p.logits_row, index, ~p.mask[row * p.mask_row + index / Piece<Bits>::kPerWord]);
  piece.write(p.banned);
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
      if (__popc(words) > kFewWords && p.logits_column == 1 && is_whole && gpu::are_aligned(16, logits)) {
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
    const auto stream = op_builder::stream(logits);
    const int64_t width = 16 / logits.element_size();
    const bool is_all_pieces = p.logits_column == 1 && p.mask_column == 1 && p.vocab % width == 0 &&
                               (p.rows == 1 || p.logits_row % width == 0) && gpu::are_aligned(16, p.logits);
    // A small mask needs all the threads that it can get. A large one needs several loads in flight for each.
    if (is_all_pieces && p.count * p.words < (1 << 16)) {
      const dim3 grid((p.vocab / width + 2 * kThreads - 1) / (2 * kThreads), p.count);
      apply_to_few<<<grid, 2 * kThreads, 0, stream>>>(p);
    } else if (p.count * p.words < (1 << 21)) {
      launch<1>(p, stream);
    } else {
      launch<4>(p, stream);
    }
  });
}
