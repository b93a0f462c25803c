// Checks the bitmask's vector path and the 16-bit conversions against plain loops. It runs under qemu,
// without torch.
#include <cmath>
#include <cstdio>
#include <random>

#include "cpu.h"
#include "simd.h"

template <class Bits>
int wrong_bans(std::mt19937& draw) {
  const uint32_t bans = draw() % 8 ? draw() : ~0u;
  Bits logits[35], before[35];
  for (int i = 0; i < 35; ++i) logits[i] = before[i] = static_cast<Bits>(draw());
  bitmask::ban(logits + 1, bans, Bits{0xfc00});
  int wrong = 0;
  for (int i = 0; i < 35; ++i)
    wrong += logits[i] != (i >= 1 && i <= 32 && bans >> (i - 1) & 1 ? 0xfc00 : before[i]);
  return wrong;
}

template <class T>
int wrong_conversions(std::mt19937& draw, float precision) {
  const float value = std::uniform_real_distribution<float>(1, 1000)(draw);
  T stored[cpu::kLanes];
  cpu::store(stored, cpu::Floats{} + value);
  return std::fabs(cpu::load(stored)[cpu::kLanes - 1] - value) > precision * value;
}

int main() {
  std::mt19937 draw(0);
  int wrong = 0;
  for (int round = 0; round < 10000; ++round) {
    wrong += wrong_bans<uint16_t>(draw) + wrong_bans<uint32_t>(draw);
    wrong += wrong_conversions<op_builder::half>(draw, 0x1p-11f) +
             wrong_conversions<op_builder::bfloat16>(draw, 0x1p-8f);
  }
  std::printf("%s: %d wrong\n", bitmask::kPath, wrong);
}
