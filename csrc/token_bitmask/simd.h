// ban(logits, bans, banned) writes `banned` to each of 32 contiguous logits whose bit is set in `bans`.
// with_bans(words) has a bit for each of 32 contiguous words of a mask that bans any token.
#pragma once

#include <cstdint>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__ARM_NEON)
#include <arm_neon.h>
#endif

namespace bitmask {

// The portable path. It touches only banned tokens, so it also serves a row's last word and strided rows.
template <class Bits>
inline void ban_each(Bits* logits, int64_t stride, uint32_t bans, Bits banned) {
  for (; bans; bans &= bans - 1) logits[__builtin_ctz(bans) * stride] = banned;
}

inline uint32_t with_bans(const int32_t* words) {
  uint32_t found = 0;
#if defined(__AVX2__)
  for (int at = 0; at < 32; at += 8) {
    const __m256i eight = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(words + at));
    const __m256i keeps_all = _mm256_cmpeq_epi32(eight, _mm256_set1_epi32(-1));
    found |= static_cast<uint32_t>(_mm256_movemask_ps(_mm256_castsi256_ps(keeps_all)) ^ 0xff) << at;
  }
#else
  for (int at = 0; at < 32; ++at) found |= static_cast<uint32_t>(words[at] != -1) << at;
#endif
  return found;
}

#if defined(__AVX512BW__)

constexpr const char* kPath = "avx512";

inline void ban(uint32_t* logits, uint32_t bans, uint32_t banned) {
  _mm512_mask_storeu_epi32(logits, static_cast<__mmask16>(bans), _mm512_set1_epi32(banned));
  _mm512_mask_storeu_epi32(logits + 16, static_cast<__mmask16>(bans >> 16), _mm512_set1_epi32(banned));
}

inline void ban(uint16_t* logits, uint32_t bans, uint16_t banned) {
  _mm512_mask_storeu_epi16(logits, bans, _mm512_set1_epi16(banned));
}

#elif defined(__AVX2__)

constexpr const char* kPath = "avx2";

// A blend, because AVX2's masked store is very slow on AMD.
inline void blend(void* logits, __m256i chosen, __m256i banned) {
  __m256i* vector = static_cast<__m256i*>(logits);
  _mm256_storeu_si256(vector, _mm256_blendv_epi8(_mm256_loadu_si256(vector), banned, chosen));
}

inline void ban(uint32_t* logits, uint32_t bans, uint32_t banned) {
  const __m256i lanes = _mm256_setr_epi32(1, 2, 4, 8, 16, 32, 64, 128);
  for (int at = 0; at < 32; at += 8) {
    const __m256i bits = _mm256_and_si256(_mm256_set1_epi32(bans >> at), lanes);
    blend(logits + at, _mm256_cmpeq_epi32(bits, lanes), _mm256_set1_epi32(banned));
  }
}

inline void ban(uint16_t* logits, uint32_t bans, uint16_t banned) {
  const __m256i lanes =
      _mm256_setr_epi16(1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, -32768);
  for (int at = 0; at < 32; at += 16) {
    const __m256i bits = _mm256_and_si256(_mm256_set1_epi16(static_cast<int16_t>(bans >> at)), lanes);
    blend(logits + at, _mm256_cmpeq_epi16(bits, lanes), _mm256_set1_epi16(banned));
  }
}

#elif defined(__ARM_NEON)

constexpr const char* kPath = "neon";

inline void ban(uint32_t* logits, uint32_t bans, uint32_t banned) {
  const uint32x4_t lanes = {1, 2, 4, 8};
  for (int at = 0; at < 32; at += 4) {
    const uint32x4_t chosen = vtstq_u32(vdupq_n_u32(bans >> at), lanes);
    vst1q_u32(logits + at, vbslq_u32(chosen, vdupq_n_u32(banned), vld1q_u32(logits + at)));
  }
}

inline void ban(uint16_t* logits, uint32_t bans, uint16_t banned) {
  const uint16x8_t lanes = {1, 2, 4, 8, 16, 32, 64, 128};
  for (int at = 0; at < 32; at += 8) {
    const uint16x8_t chosen = vtstq_u16(vdupq_n_u16(static_cast<uint16_t>(bans >> at)), lanes);
    vst1q_u16(logits + at, vbslq_u16(chosen, vdupq_n_u16(banned), vld1q_u16(logits + at)));
  }
}

#else

constexpr const char* kPath = "portable";

template <class Bits>
inline void ban(Bits* logits, uint32_t bans, Bits banned) {
  if (bans != ~0u) return ban_each(logits, 1, bans, banned);
  for (int at = 0; at < 32; ++at) logits[at] = banned;
}

#endif

}  // namespace bitmask
