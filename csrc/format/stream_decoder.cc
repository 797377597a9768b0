#include "format/stream_decoder.h"

#include <algorithm>

#include "format/fields.h"

namespace ncclprof::format {
namespace {

// A segment's first block must fit in this many bytes. That bounds the work on damaged data that is full of markers.
constexpr size_t kMaxProcessBytes = 64U << 10U;
// The rest of a block is decoded too if it is shorter than this, or than a quarter of what was asked for.
constexpr size_t kMinBytesLeftInBlock = 1024;
// These are the bits for proxy operations and for kernel phases, in the mask of events that the plugin asked for.
constexpr uint64_t kLateDetailEvents = (1U << 3U) | (1U << 15U);

}  // namespace

std::optional<SegmentStart> find_segment(std::string_view bytes, size_t from) {
  for (size_t at = from; (at = bytes.find(kMagic, at)) != std::string_view::npos; ++at) {
    const std::optional<uint16_t> version = read_marker(bytes.substr(at));
    if (version && *version > kVersion) {
      throw NewerFormat(*version);
    }
    const std::optional<Block> first = version ? BlockReader(bytes.substr(at, kMaxProcessBytes)).next() : std::nullopt;
    try {
      if (first && first->kind == BlockKind::kProcess && find_number(first->payload, Key::kSegment) >= 0) {
        return SegmentStart{at, first->payload};
      }
    } catch (const Malformed&) {
      continue;
    }
  }
  return std::nullopt;
}

size_t StreamDecoder::read(std::string_view bytes, bool is_file_end, size_t enough) {
  const size_t slack = std::max(enough / 4, kMinBytesLeftInBlock);
  enough = std::min(enough, bytes.size()) + block_progress_;
  size_t whole_until = 0;
  for (;;) {
    if (open_crc_) {
      whole_until = read_blocks(bytes, whole_until, enough, slack);
      const bool has_enough = whole_until + block_progress_ >= enough && whole_until < bytes.size();
      if (is_block_cut_ ? !is_file_end : has_enough) {
        return whole_until;
      }
    }
    const std::optional<SegmentStart> start = find_segment(bytes, whole_until);
    if (!start) {
      break;
    }
    stream_.damaged_bytes += static_cast<int64_t>(start->offset - whole_until);
    BlockReader reader(bytes.substr(start->offset));
    reader.next();
    is_in_copy_ = !begin_segment(start->process);
    open_crc_ = reader.crc();
    whole_until = bytes.size() - reader.rest().size();
  }
  if (!is_file_end) {
    return whole_until;
  }
  end_file(bytes.substr(whole_until));
  return bytes.size();
}

size_t StreamDecoder::read_blocks(std::string_view bytes, size_t from, size_t enough, size_t slack) {
  BlockReader reader(bytes.substr(from), open_crc_.value_or(0));
  size_t whole_until = from;
  try {
    for (std::optional<Block> block;;) {
      whole_until = bytes.size() - reader.rest().size();
      open_crc_ = reader.crc();
      last_crc_ = is_in_copy_ ? last_crc_ : reader.crc();
      if (block = whole_until < enough ? reader.next(block_progress_ > 0) : std::nullopt; !block) {
        break;
      }
      if (is_in_copy_) {
        continue;
      }
      const bool may_stop_inside = block->kind == BlockKind::kEvents && shapes_ && !has_late_details_;
      if (may_stop_inside && block->payload.size() > enough - whole_until + slack) {
        read_events(block->payload, enough - whole_until);
        break;
      }
      read_block(*block);
    }
  } catch (const Malformed&) {
    open_crc_.reset();
    block_progress_ = 0;
  }
  is_block_cut_ = reader.cut_short();
  return whole_until;
}

void StreamDecoder::end_file(std::string_view rest) {
  // A file with no new segment was an earlier copy, and says nothing of how the stream ends.
  if (n_segments_ > n_segments_before_file_) {
    // Zeros are not damage. They pad the reserve file, and a live file on NFS may show them for a while.
    if (rest.find_first_not_of('\0') == std::string_view::npos) {
      stream_.cut_short = false;
    } else if (rest[0] == kMagic[0] ? rest.size() < kMaxProcessBytes : is_block_cut_) {
      stream_.cut_short = true;
    } else {
      stream_.cut_short = false;
      stream_.damaged_bytes += static_cast<int64_t>(rest.size());
    }
  }
  n_segments_before_file_ = n_segments_;
  open_crc_.reset();
  is_block_cut_ = false;
  block_progress_ = 0;
}

// A segment is skipped if it belongs to another stream, or if its number has been reached already. That is so for a
// copy of a file, and for a reserve (the file that is written while the disk is full) once appending has resumed.
bool StreamDecoder::begin_segment(std::string_view process) {
  const int64_t number = find_number(process, Key::kSegment);
  const int64_t token = find_number(process, Key::kStream);
  if (number <= segment_ || (n_segments_ > 0 && token != token_)) {
    return false;
  }
  if (n_segments_++ == 0) {
    stream_.first_process = process;
  } else if (number != segment_ + 1 || find_number(process, Key::kPreviousCrc) != last_crc_) {
    ++stream_.gaps;
    for (auto& [unused, known] : stream_.contexts) {
      known.decoder.note_gap();
    }
  }
  stream_.last_process = process;
  token_ = token;
  segment_ = number;
  begin_ns_ = find_number(process, Key::kBeginNs, 0);
  stream_.last_write_ns = std::max(stream_.last_write_ns, begin_ns_);
  return true;
}

DecodedContext& StreamDecoder::context(uint64_t number) {
  if (number >= kMaxContexts) {
    throw Malformed("a context's number is out of range");
  }
  return stream_.contexts[static_cast<uint32_t>(number)];
}

void StreamDecoder::read_block(const Block& block) {
  switch (block.kind) {
    case BlockKind::kComm:
      read_identity(block.payload);
      break;
    case BlockKind::kCounters:
      read_counters(block.payload);
      break;
    case BlockKind::kHeartbeat:
      stream_.last_write_ns = std::max(stream_.last_write_ns, find_number(block.payload, Key::kNowNs));
      stream_.heartbeat = block.payload;
      break;
    case BlockKind::kEvents:
      read_events(block.payload, block.payload.size());
      break;
    default:
      break;
  }
}

void StreamDecoder::read_identity(std::string_view fields) {
  DecodedContext& known = context(static_cast<uint64_t>(find_number(fields, Key::kContext)));
  if (known.identity != fields) {
    known.identity = fields;
    ++stream_.n_identity_changes;
    const auto mask = static_cast<uint64_t>(find_number(fields, Key::kMask, 0));
    has_late_details_ = has_late_details_ || (mask & kLateDetailEvents) != 0;
  }
}

void StreamDecoder::read_counters(std::string_view fields) {
  DecodedContext& known = context(static_cast<uint64_t>(find_number(fields, Key::kContext)));
  RecordTotals& read = known.decoder.totals;
  known.missing = {minus(find_number(fields, Key::kWrittenOps, 0), read.first_ops),
                   minus(find_number(fields, Key::kWrittenChannels, 0), read.first_channels)};
  if (n_segments_ == 1 && known.counters_segment < 0) {
    known.missing_before = known.missing;
  }
  if (const int64_t doubtful_op = find_number(fields, Key::kDoubtfulOp, 0); doubtful_op < kMaxSaneValue) {
    read.doubtful_op = std::max(read.doubtful_op, doubtful_op);
  }
  known.counters = fields;
  known.counters_segment = segment_;
}

// Decodes the share `until / payload.size()` of each section.
void StreamDecoder::read_events(std::string_view payload, size_t until) {
  if (block_progress_ == 0) {
    section_progress_.clear();
  }
  Cursor cursor(payload);
  stream_.last_write_ns = std::max(stream_.last_write_ns, plus(begin_ns_, cursor.take_int()));
  for (size_t number = 0; !cursor.done(); ++number) {
    DecodedContext& known = context(cursor.take_varint());
    if (known.decoder_segment != n_segments_) {
      known.decoder_segment = n_segments_;
      known.decoder.begin_segment();
    }
    const std::string_view section = cursor.take_bytes();
    if (!shapes_) {
      continue;
    }
    section_progress_.resize(std::max(section_progress_.size(), number + 1));
    size_t& done = section_progress_[number];
    if (const size_t goal = section.size() * until / payload.size(); done < goal) {
      done += known.decoder.read(section.substr(done), *shapes_, goal - done);
    }
    known.is_partly_read = done < section.size();
  }
  block_progress_ = until < payload.size() ? until : 0;
}

}  // namespace ncclprof::format
