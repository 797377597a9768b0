// Writes and reads the integers and byte strings of a trace. A varint is an unsigned LEB128.
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>

namespace ncclprof::format {

constexpr size_t kMaxVarintBytes = 10;
// Stands for a value that the trace does not hold.
constexpr int64_t kUnknown = INT64_MIN;
// Beyond this a time or a count is nonsense, and sums of a few could overflow.
constexpr int64_t kMaxSaneValue = int64_t{uint64_t{1} << 61U};

// These wrap, since NCCL may hand over any 64 bits as a time.
constexpr int64_t minus(int64_t a, int64_t b) {
  return static_cast<int64_t>(static_cast<uint64_t>(a) - static_cast<uint64_t>(b));
}
constexpr int64_t plus(int64_t a, int64_t b) {
  return static_cast<int64_t>(static_cast<uint64_t>(a) + static_cast<uint64_t>(b));
}

inline void put_byte(std::string& out, unsigned byte) { out.push_back(static_cast<char>(byte)); }

inline void put_varint(std::string& out, uint64_t value) {
  for (; value >= 0x80; value >>= 7U) {
    put_byte(out, static_cast<unsigned>(value) | 0x80U);
  }
  put_byte(out, static_cast<unsigned>(value));
}

// Writes a signed value in zigzag coding, so that small negative numbers are short too.
inline void put_int(std::string& out, int64_t value) {
  put_varint(out, (static_cast<uint64_t>(value) << 1U) ^ (value < 0 ? UINT64_MAX : 0));
}

inline void put_bytes(std::string& out, std::string_view bytes) {
  put_varint(out, bytes.size());
  out.append(bytes);
}

// Writes the lowest `width` bytes of a value, in little-endian order.
inline void put_fixed(std::string& out, uint32_t value, size_t width) {
  for (size_t i = 0; i < width; ++i, value >>= 8U) {
    put_byte(out, value);
  }
}

struct Malformed : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Reads what the `put_` functions write. It throws Malformed rather than read past its end.
class Cursor {
 public:
  explicit Cursor(std::string_view bytes) : at_(bytes.data()), end_(at_ + bytes.size()) {}

  [[nodiscard]] bool done() const { return at_ == end_; }
  [[nodiscard]] std::string_view rest() const { return {at_, static_cast<size_t>(end_ - at_)}; }

  uint8_t take_byte() {
    if (done()) {
      throw Malformed("a record is cut short");
    }
    return static_cast<uint8_t>(*at_++);
  }

  uint64_t take_varint() {
    uint64_t value = 0;
    for (unsigned shift = 0; shift < 7 * kMaxVarintBytes; shift += 7) {
      const uint64_t byte = take_byte();
      value |= (byte & 0x7FU) << shift;
      if (byte < 0x80) {
        return value;
      }
    }
    throw Malformed("a number is too long");
  }

  int64_t take_int() {
    const uint64_t coded = take_varint();
    return static_cast<int64_t>((coded >> 1U) ^ (0 - (coded & 1U)));
  }

  std::string_view take_bytes() {
    const uint64_t length = take_varint();
    if (length > rest().size()) {
      throw Malformed("a length runs past its block");
    }
    at_ += length;
    return {at_ - length, length};
  }

  uint32_t take_fixed(unsigned width) {
    uint32_t value = 0;
    for (unsigned i = 0; i < width; ++i) {
      value |= static_cast<uint32_t>(take_byte()) << (8 * i);
    }
    return value;
  }

 private:
  const char* at_;
  const char* end_;
};

}  // namespace ncclprof::format
