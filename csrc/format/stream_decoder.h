// Decodes one process's files, as far as they are whole. It can stop after any record, and resume later.
//
// Those files are the process's stream. format/blocks.h defines segments and blocks, and format/events.h contexts and
// shapes. A block of events has a section for each context that has records in it.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "format/blocks.h"
#include "format/event_decoder.h"

namespace ncclprof::format {

struct NewerFormat : std::runtime_error {
  explicit NewerFormat(int version) : std::runtime_error(std::to_string(version)) {}
};

struct SegmentStart {
  size_t offset;
  std::string_view process;  // The fields of its first block, which describes the process.
};

// Returns the first segment at or after `from` whose first block is whole. Throws NewerFormat.
std::optional<SegmentStart> find_segment(std::string_view bytes, size_t from);

// Counts the operations and channels that a `counters` block says were written, and that were not read.
struct Missing {
  int64_t ops = 0;
  int64_t channels = 0;
};

struct DecodedContext {
  std::string identity;  // The fields of its latest `comm` block.
  std::string counters;  // The fields of its latest `counters` block.
  int64_t counters_segment = -1;
  Missing missing;
  Missing missing_before;  // Of those, the ones before the first segment that was read.
  EventDecoder decoder;
  bool is_partly_read = false;   // The block that the decoder stopped in has more of its records.
  uint64_t decoder_segment = 0;  // The segment of its latest events, counted from 1, or 0 if it has none.
};

struct DecodedStream {
  std::string first_process;
  std::string last_process;
  std::string heartbeat;
  int64_t last_write_ns = kUnknown;
  int64_t damaged_bytes = 0;
  int64_t gaps = 0;        // Places where something between two segments is missing.
  bool cut_short = false;  // The last block is not all there.
  int64_t n_identity_changes = 0;
  std::map<uint32_t, DecodedContext> contexts;
};

class StreamDecoder {
 public:
  // Several decoders may share `shapes`. With none, the events are skipped.
  explicit StreamDecoder(std::shared_ptr<Interner> shapes) : shapes_(std::move(shapes)) {}

  // Decodes the whole blocks at the start of `bytes`, and returns how many bytes it has used up. The next call
  // must begin with the rest. It stops early once it has decoded `enough` bytes.
  //
  // That may be inside a long block of events. Each of its contexts is then decoded equally far, so that all reach
  // about the same time. Such a block is not used up, and `block_progress` says how much of it is decoded. A process
  // that records transfers or phases stops only between blocks, since those may come long after their operations.
  //
  // `is_file_end` says that nothing follows in this file, so what cannot be decoded is given up. Files must come in
  // the order of their segments, and each may start at any segment's marker. Throws NewerFormat.
  size_t read(std::string_view bytes, bool is_file_end, size_t enough = SIZE_MAX);

  [[nodiscard]] size_t block_progress() const { return block_progress_; }
  DecodedStream& stream() { return stream_; }
  // Throws Malformed if the number is out of range.
  DecodedContext& context(uint64_t number);

 private:
  // Returns the offset at which it stopped.
  size_t read_blocks(std::string_view bytes, size_t from, size_t enough, size_t slack);
  // Returns false if the segment is to be skipped.
  bool begin_segment(std::string_view process);
  // Decides whether the bytes that are left at a file's end are padding, a block that is cut off, or damage.
  void end_file(std::string_view rest);
  void read_block(const Block& block);
  void read_identity(std::string_view fields);
  void read_counters(std::string_view fields);
  void read_events(std::string_view payload, size_t until);

  std::shared_ptr<Interner> shapes_;
  DecodedStream stream_;
  int64_t token_ = kUnknown;  // The stream's random id.
  int64_t segment_ = -1;
  int64_t begin_ns_ = 0;
  int64_t last_crc_ = kUnknown;  // Of the last block that was not in a copy.
  uint64_t n_segments_ = 0;
  uint64_t n_segments_before_file_ = 0;
  std::optional<uint32_t> open_crc_;  // Set while more blocks of a segment may follow.
  bool is_in_copy_ = false;           // The open segment has been read before, so it is only checked.
  bool is_block_cut_ = false;         // The bytes ran out in the middle of a block.
  bool has_late_details_ = false;     // The process records transfers or phases.
  size_t block_progress_ = 0;
  std::vector<size_t> section_progress_;  // How much of each section of that block is decoded.
};

}  // namespace ncclprof::format
