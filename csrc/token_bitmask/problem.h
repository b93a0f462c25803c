// The arguments of apply_token_bitmask, checked, in a form that host and device code share.
#pragma once

#include <op_builder/tensor.h>

#include <optional>

namespace bitmask {

// Logits are only ever overwritten, so they are handled as Bits: uint16_t or uint32_t.
template <class Bits>
struct Problem {
  Bits* logits;
  const int32_t* mask;
  const void* indices;
  int64_t count, rows, vocab, words;
  int64_t logits_row, logits_column, mask_row, mask_column, index_stride;
  bool wide_indices;
  Bits banned;

  // The row of the i-th of `count` items. One that is not below `rows` must be left alone.
  OP_BUILDER_HOST_DEVICE uint64_t row(int64_t i) const {
    if (!indices) return i;
    return wide_indices ? static_cast<const int64_t*>(indices)[i * index_stride]
                        : static_cast<int64_t>(static_cast<const int32_t*>(indices)[i * index_stride]);
  }

  // A bit for each token of this word that gets -inf. Tokens past the vocabulary never do.
  OP_BUILDER_HOST_DEVICE uint32_t bans(int64_t row, int64_t word) const {
    if (word >= words) return 0;
    const uint32_t bits = ~static_cast<uint32_t>(mask[row * mask_row + word * mask_column]);
    const int64_t left = vocab - word * 32;
    return left < 32 ? bits & ((1u << left) - 1) : bits;
  }

  void check_indices_on_host() const {
    for (int64_t i = 0; indices && i < count; ++i) {
      OP_BUILDER_CHECK(row(i) < static_cast<uint64_t>(rows), "index ", static_cast<int64_t>(row(i)),
                       " is out of range for ", rows, " rows");
    }
  }
};

// Calls solve(problem) unless there is nothing to do.
template <class Solve>
void with_problem(op_builder::TensorView logits, op_builder::TensorView mask, int64_t vocab,
                  const std::optional<op_builder::TensorView>& indices, const Solve& solve) {
  using op_builder::DType;
  OP_BUILDER_CHECK(logits.dim() == 1 || logits.dim() == 2, "logits must be 1-D or 2-D, not ", logits.sizes());
  OP_BUILDER_CHECK(mask.dim() == 1 || mask.dim() == 2, "bitmask must be 1-D or 2-D, not ", mask.sizes());
  OP_BUILDER_CHECK(0 <= vocab && vocab <= logits.size(-1) && vocab <= mask.size(-1) * 32, "vocab_size is ",
                   vocab, ", but logits have ", logits.size(-1), " tokens and bitmask has ",
                   mask.size(-1) * 32);
  const int64_t rows = logits.dim() == 2 ? logits.size(0) : 1, mask_rows = mask.dim() == 2 ? mask.size(0) : 1;
  OP_BUILDER_CHECK(indices || rows == mask_rows, "logits have ", rows, " rows and bitmask has ", mask_rows,
                   "; without indices they must be equal");
  if (indices) {
    OP_BUILDER_CHECK(
        indices->dim() == 1 && (indices->dtype() == DType::Int32 || indices->dtype() == DType::Int64),
        "indices must be 1-D int32 or int64, not ", indices->dtype(), " ", indices->sizes());
  }
  const auto run = [&](auto banned) {
    using Bits = decltype(banned);
    const Problem<Bits> problem{static_cast<Bits*>(logits.raw_data()),
                                mask.data<int32_t>(),
                                indices ? indices->raw_data() : nullptr,
                                indices ? indices->numel() : rows,
                                rows < mask_rows ? rows : mask_rows,
                                vocab,
                                (vocab + 31) / 32,
                                logits.stride(0),
                                logits.stride(-1),
                                mask.stride(0),
                                mask.stride(-1),
                                indices ? indices->stride(0) : 0,
                                indices && indices->dtype() == DType::Int64,
                                banned};
    if (problem.count > 0 && vocab > 0) solve(problem);
  };
  op_builder::dispatch_floats(logits.dtype(), [&](auto zero) {
    using T = decltype(zero);
    if constexpr (sizeof(T) == 4) {
      run(uint32_t{0xff800000});
    } else {
      run(T(-__builtin_inff()).bits);
    }
  });
}

}  // namespace bitmask
