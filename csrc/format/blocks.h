// Writes and reads the segments of a trace file. See docs/internals/trace-format.md.
//
// A segment is a piece of a file that can be read alone. It is a marker followed by blocks. The marker is kMagic, the
// format's version, and the version's complement. A block is its kind (1 byte), its payload's length (3), a CRC (4) and
// the payload. Each CRC continues from the one before, so a missing block is noticed.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "format/crc32.h"
#include "format/fast_crc32.h"
#include "format/wire.h"

namespace ncclprof::format {

constexpr uint16_t kVersion = 1;
constexpr std::string_view kMagic = "\x89NCCLPRF";
constexpr std::string_view kSuffix = ".ncclprof";
constexpr size_t kMarkerBytes = 12;
constexpr size_t kBlockHeadBytes = 8;
constexpr size_t kMaxPayloadBytes = (1U << 24U) - 1;

enum class BlockKind : uint8_t { kProcess = 1, kComm, kCounters, kHeartbeat, kEvents };

class BlockWriter {
 public:
  void begin_segment(std::string& out) {
    const size_t start = out.size();
    out.append(kMagic);
    put_fixed(out, kVersion, 2);
    put_fixed(out, ~uint32_t{kVersion}, 2);
    crc_ = crc32(0, std::string_view(out).substr(start));
  }

  // Appends a block to `out`. The payload may not exceed kMaxPayloadBytes.
  void add(std::string& out, BlockKind kind, std::string_view payload) {
    const size_t start = out.size();
    put_byte(out, static_cast<unsigned>(kind));
    put_fixed(out, static_cast<uint32_t>(payload.size()), 3);
    crc_ = crc32(crc32(crc_, std::string_view(out).substr(start)), payload);
    put_fixed(out, crc_, 4);
    out.append(payload);
  }

  [[nodiscard]] uint32_t crc() const { return crc_; }

 private:
  uint32_t crc_ = 0;
};

// Returns the format's version, if `bytes` starts with a whole marker.
inline std::optional<uint16_t> read_marker(std::string_view bytes) {
  if (bytes.size() < kMarkerBytes || bytes.substr(0, kMagic.size()) != kMagic) {
    return std::nullopt;
  }
  Cursor cursor(bytes.substr(kMagic.size()));
  const uint32_t version = cursor.take_fixed(2);
  return (version ^ cursor.take_fixed(2)) == UINT16_MAX ? std::optional<uint16_t>(version) : std::nullopt;
}

struct Block {
  BlockKind kind;
  std::string_view payload;
};

class BlockReader {
 public:
  // Begins a segment. `bytes` must start with a whole marker.
  explicit BlockReader(std::string_view bytes)
      : rest_(bytes.substr(kMarkerBytes)), crc_(crc32(0, bytes.substr(0, kMarkerBytes))) {}

  // Goes on with a segment. `bytes` starts with a block, and `crc` is that of the block before it.
  BlockReader(std::string_view bytes, uint32_t crc) : rest_(bytes), crc_(crc) {}

  // Returns the next block, or nothing at the segment's end or at a block that is cut off or damaged. `is_checked`
  // says that this block has been read before, so its CRC need not be worked out again.
  std::optional<Block> next(bool is_checked = false) {
    if (rest_.empty() || rest_[0] == kMagic[0]) {
      return std::nullopt;
    }
    cut_short_ = rest_.size() < kBlockHeadBytes;
    if (cut_short_) {
      return std::nullopt;
    }
    Cursor head(rest_);
    const auto kind = static_cast<BlockKind>(head.take_byte());
    const size_t length = head.take_fixed(3);
    const uint32_t expected = head.take_fixed(4);
    const std::string_view payload = head.rest().substr(0, length);
    cut_short_ = payload.size() < length;
    if (cut_short_ || (!is_checked && fast_crc32(crc32(crc_, rest_.substr(0, 4)), payload) != expected)) {
      return std::nullopt;
    }
    crc_ = expected;
    rest_.remove_prefix(kBlockHeadBytes + length);
    return Block{kind, payload};
  }

  [[nodiscard]] std::string_view rest() const { return rest_; }
  [[nodiscard]] uint32_t crc() const { return crc_; }
  // Whether the bytes ran out in the middle of a block.
  [[nodiscard]] bool cut_short() const { return cut_short_; }

 private:
  std::string_view rest_;
  uint32_t crc_;
  bool cut_short_ = false;
};

}  // namespace ncclprof::format
