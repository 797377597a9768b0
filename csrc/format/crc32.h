// The CRC-32 of zlib, eight bytes at a step. The plugin may not link zlib itself.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <string_view>

namespace ncclprof::format {

constexpr uint32_t kCrcPolynomial = 0xEDB88320;

inline constexpr auto kCrcTables = [] {
  std::array<std::array<uint32_t, 256>, 8> tables{};
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t crc = byte;
    for (auto& table : tables) {
      for (int bit = 0; bit < 8; ++bit) {
        crc = (crc >> 1U) ^ ((crc & 1U) * kCrcPolynomial);
      }
      table[byte] = crc;
    }
  }
  return tables;
}();

inline uint32_t crc32(uint32_t previous, std::string_view bytes) {
  static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);
  uint32_t crc = ~previous;
  for (; bytes.size() >= 8; bytes.remove_prefix(8)) {
    uint64_t word = 0;
    std::memcpy(&word, &bytes.front(), sizeof word);
    word ^= crc;
    crc = 0;
    for (unsigned i = 0; i < 8; ++i) {
      crc ^= kCrcTables[7 - i][static_cast<uint8_t>(word >> (8 * i))];
    }
  }
  for (const char byte : bytes) {
    crc = (crc >> 8U) ^ kCrcTables[0][static_cast<uint8_t>(crc ^ static_cast<uint8_t>(byte))];
  }
  return ~crc;
}

}  // namespace ncclprof::format
