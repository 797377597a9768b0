// Decodes one context's records, and holds them until a reader releases them. EventEncoder writes them.
// format/events.h defines contexts, shapes and segments.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "format/events.h"
#include "format/wire.h"

namespace ncclprof::format {

// Numbers distinct byte strings from 0.
class Interner {
 public:
  int32_t intern(std::string_view bytes);
  [[nodiscard]] const std::vector<std::string>& all() const { return all_; }

 private:
  std::map<std::string, int32_t, std::less<>> numbers_;
  std::vector<std::string> all_;
};

struct OpRecord {
  int64_t number;
  int64_t seq;
  int64_t count;
  int64_t host_ns;
  int64_t step;
  int64_t user_tag;
  int64_t call_number;
  int32_t shape;  // Its number in the interner.
  int32_t peer;
  int32_t position;
  CallLink link;
};

// An API call that was written before NCCL had enqueued its operation.
struct CallRecord {
  int64_t number;
  int64_t call_ns;
  int64_t count;
  int64_t root;
  int64_t user_tag;
  int64_t seq;
  int64_t step;
  int32_t shape;
};

constexpr uint32_t kNoRow = UINT32_MAX;

struct ChannelRecord {
  int64_t op;  // The operation's number.
  int64_t start;
  int64_t end;  // kUnknown while it is open.
  uint8_t channel;
  uint32_t earlier_open = kNoRow;  // While it is open, this is the row of the channel's previous open record.
};

// Says that the GPU's timer had reached `gpu_time` by `host_ns`.
struct Anchor {
  int64_t host_ns;
  int64_t gpu_time;
};

// The records that have been decoded and not yet released.
struct Records {
  std::vector<OpRecord> ops;
  std::vector<ChannelRecord> channels;
  std::vector<CallRecord> calls;
  std::vector<int64_t> cancelled_calls;
  std::vector<Anchor> anchors;
  // The other kinds, by Detail. Each row has the layout's values, and then an index into `texts` or -1.
  std::array<std::vector<int64_t>, kDetailLayouts.size()> details;
  std::vector<std::string> texts;
};

// What is known of all the records so far, whether or not they are still held.
struct RecordTotals {
  // These two count operations and channels, each once, at the first record that was written for it. See
  // "Counting" in docs/internals/trace-format.md.
  int64_t first_ops = 0;
  int64_t first_channels = 0;
  int64_t stray_ends = 0;                // Ends of channels whose start is missing.
  int64_t orphan_channels = 0;           // Channels whose operation is missing.
  int64_t recovered_calls = 0;           // Lost calls whose operations are here after all, or were filtered out.
  int64_t doubtful_op = 0;               // Operations up to this number may have lost a record.
  int64_t first_started_op = INT64_MAX;  // The lowest number of an operation with a channel,
  int64_t last_started_op = 0;           // and the highest.
  int64_t skipped_op = 0;   // Operations up to this number may have run on a channel that NCCL did not report.
  int64_t latest_op = 0;    // The number of the last operation that was decoded,
  int64_t released_op = 0;  // and that of the last one that was released.
  int64_t latest_call_ns = kUnknown;
  int32_t largest_peer = 0;
};

// Returns how many values a row of `Records::details` has: one for each column, and one for the text's index.
constexpr size_t detail_width(size_t kind) {
  size_t width = 2;
  for (const char c : std::string_view(kDetailLayouts[kind].columns)) {
    width += c == ' ' ? 1 : 0;
  }
  return width;
}

class EventDecoder {
 public:
  // Forgets the previous values and the shapes, which start again in each segment.
  void begin_segment();
  // Decodes records until it has used `enough` bytes, and returns how many it has used. Shapes are added to `shapes`.
  // Throws Malformed.
  size_t read(std::string_view section, Interner& shapes, size_t enough = SIZE_MAX);
  // Notes that some records between the last section and the next are missing.
  void note_gap();
  // Must be called after `records.channels` was changed from outside, so that ends find their starts.
  void index_open_channels();

  Records records;
  RecordTotals totals;

 private:
  void read_op(unsigned tag, Cursor& cursor);
  void read_channel(unsigned tag, Cursor& cursor);
  void read_detail(size_t kind, std::string_view body, Interner& shapes);
  uint32_t& latest_open(uint8_t channel);
  [[nodiscard]] size_t checked_shape(uint64_t index) const;

  Running running_;
  int64_t step_ = kUnknown;
  std::vector<int32_t> shapes_;  // The segment's shapes, as numbers in the interner.
  // Each channel's open records form a linked list, from the latest to the earliest. This has the row of its head.
  std::vector<uint32_t> latest_open_;
};

}  // namespace ncclprof::format
