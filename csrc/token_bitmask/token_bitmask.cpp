#include "problem.h"
#include "simd.h"

namespace {

constexpr int64_t kWordsPerTask = 4096;

// `p` comes by value, or each store to the logits would make the compiler read its members again.
template <class Bits>
void apply(const bitmask::Problem<Bits> p, int64_t row, int64_t begin, int64_t end) {
  Bits* logits = p.logits + row * p.logits_row;
  const int32_t* mask = p.mask + row * p.mask_row;
  const int64_t whole = p.logits_column != 1 ? 0 : p.vocab / 32 < end ? p.vocab / 32 : end;
  int64_t word = begin;
  for (; p.mask_column == 1 && word + 32 <= whole; word += 32) {
    for (uint32_t busy = bitmask::with_bans(mask + word); busy; busy &= busy - 1) {
      const int64_t at = word + __builtin_ctz(busy);
      bitmask::ban(logits + at * 32, ~mask[at], p.banned);
    }
  }
  for (; word < whole; ++word) {
    if (const uint32_t bans = ~mask[word * p.mask_column]) bitmask::ban(logits + word * 32, bans, p.banned);
  }
  for (; word < end; ++word) {
    bitmask::ban_each(logits + word * 32 * p.logits_column, p.logits_column, p.bans(row, word), p.banned);
  }
}

}  // namespace

void apply_token_bitmask(op_builder::TensorView logits, op_builder::TensorView mask, int64_t vocab,
                         std::optional<op_builder::TensorView> indices) {
  bitmask::with_problem(logits, mask, vocab, indices, [](const auto& p) {
    p.check_indices_on_host();
    op_builder::parallel_for(0, p.count * p.words, kWordsPerTask, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin / p.words; i * p.words < end; ++i) {
        const int64_t from = begin - i * p.words, to = end - i * p.words;
        apply(p, p.row(i), from > 0 ? from : 0, to < p.words ? to : p.words);
      }
    });
  });
}
