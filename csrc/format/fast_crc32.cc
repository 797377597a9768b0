#include "format/fast_crc32.h"

#include "format/crc32.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>

#include <array>
#include <cstring>
#endif

namespace ncclprof::format {

#ifdef __x86_64__
namespace {

constexpr size_t kVectorBytes = 16;
constexpr size_t kStrideBytes = 4 * kVectorBytes;

// Returns x to this power, modulo the CRC's polynomial, in the form that a carry-less product of reflected bits needs.
constexpr int64_t power_of_x(size_t exponent) {
  uint64_t remainder = uint64_t{1} << 31U;
  for (; exponent > 0; --exponent) {
    remainder = (remainder >> 1U) ^ ((remainder & 1U) * kCrcPolynomial);
  }
  return static_cast<int64_t>(remainder << 1U);
}

bool has_carryless_multiplication() {
  std::array<unsigned, 4> registers{};
  auto& [eax, ebx, ecx, edx] = registers;
  return __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & static_cast<unsigned>(bit_PCLMUL)) != 0;
}

__m128i load(const char* bytes) {
  __m128i vector;
  std::memcpy(&vector, bytes, sizeof vector);
  return vector;
}

// A CRC is the remainder of a division of polynomials. So the first 64 bytes can be dropped, if their remainder is
// added to the next 64 after multiplying it by x to the power of the distance. This does so until one stride is left.
__attribute__((target("pclmul"))) uint32_t folded_crc32(uint32_t previous, std::string_view bytes) {
  constexpr int64_t kForLowHalf = power_of_x((8 * kStrideBytes) + 32);
  constexpr int64_t kForHighHalf = power_of_x((8 * kStrideBytes) - 32);
  const __m128i factors = _mm_set_epi64x(kForHighHalf, kForLowHalf);
  std::array<char, kStrideBytes> front{};
  std::memcpy(front.data(), &bytes.front(), kStrideBytes);
  const __m128i first = load(front.data()) ^ _mm_cvtsi32_si128(static_cast<int>(~previous));
  std::memcpy(front.data(), &first, sizeof first);
  for (bytes.remove_prefix(kStrideBytes); bytes.size() >= kStrideBytes; bytes.remove_prefix(kStrideBytes)) {
    for (size_t at = 0; at < kStrideBytes; at += kVectorBytes) {
      const __m128i old = load(&front[at]);
      const __m128i folded =
          _mm_clmulepi64_si128(old, factors, 0x00) ^ _mm_clmulepi64_si128(old, factors, 0x11) ^ load(&bytes[at]);
      std::memcpy(&front[at], &folded, sizeof folded);
    }
  }
  // `previous` is in the bytes already, and UINT32_MAX adds nothing to them.
  return crc32(crc32(UINT32_MAX, {front.data(), front.size()}), bytes);
}

}  // namespace
#endif

uint32_t fast_crc32(uint32_t previous, std::string_view bytes) {
#ifdef __x86_64__
  static const bool can_fold = has_carryless_multiplication();
  if (can_fold && bytes.size() >= 2 * kStrideBytes) {
    return folded_crc32(previous, bytes);
  }
#endif
  return crc32(previous, bytes);
}

}  // namespace ncclprof::format
