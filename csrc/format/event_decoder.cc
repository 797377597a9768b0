#include "format/event_decoder.h"

#include <algorithm>
#include <utility>

#include "format/fields.h"

namespace ncclprof::format {
namespace {

// Starts whose ends were lost stay open for ever. An end looks among this many of the latest.
constexpr size_t kMaxOpenPerChannel = 1024;

// These only estimate how many records some bytes hold, so that memory can be reserved for them.
constexpr size_t kUsualBytesPerChannel = 5;
constexpr size_t kUsualBytesPerOp = 18;

// A reader empties the vectors in each round, and growing them again by doubling costs as much as decoding.
template <class Record>
void make_room(std::vector<Record>& records, size_t n_more) {
  if (records.size() + n_more > 2 * records.capacity()) {
    records.reserve(records.size() + n_more);
  }
}

// Reads a difference, adds it to `running`, and returns the new value.
int64_t take_difference(Cursor& cursor, int64_t& running) { return running = plus(running, cursor.take_int()); }

}  // namespace

int32_t Interner::intern(std::string_view bytes) {
  if (const auto known = numbers_.find(bytes); known != numbers_.end()) {
    return known->second;
  }
  all_.emplace_back(bytes);
  return numbers_[all_.back()] = static_cast<int32_t>(all_.size() - 1);
}

void EventDecoder::begin_segment() {
  running_ = {};
  step_ = kUnknown;
  shapes_.clear();
}

void EventDecoder::note_gap() { totals.doubtful_op = std::max(totals.doubtful_op, totals.latest_op); }

uint32_t& EventDecoder::latest_open(uint8_t channel) {
  if (latest_open_.size() <= channel) {
    latest_open_.resize(channel + 1, kNoRow);
  }
  return latest_open_[channel];
}

void EventDecoder::index_open_channels() {
  latest_open_.clear();
  for (uint32_t row = 0; row < records.channels.size(); ++row) {
    if (ChannelRecord& record = records.channels[row]; record.end == kUnknown) {
      record.earlier_open = std::exchange(latest_open(record.channel), row);
    }
  }
}

// With everything inlined, the cursor stays in registers.
__attribute__((flatten)) size_t EventDecoder::read(std::string_view section, Interner& shapes, size_t enough) {
  const size_t n_bytes = std::min(enough, section.size());
  make_room(records.channels, n_bytes / kUsualBytesPerChannel);
  make_room(records.ops, n_bytes / kUsualBytesPerOp);
  Cursor cursor(section);
  for (const size_t n_spared = section.size() - std::min(enough, section.size()); cursor.rest().size() > n_spared;) {
    const unsigned tag = cursor.take_byte();
    if ((tag & channel_tag::kKindMask) == channel_tag::kBase) {
      read_channel(tag, cursor);
    } else if ((tag & op_tag::kKindMask) == op_tag::kBase) {
      read_op(tag, cursor);
    } else if (tag > 0 && tag < kDetailLimit) {
      read_detail(tag, cursor.take_bytes(), shapes);
    } else {
      throw Malformed("a record is of no known kind");
    }
  }
  return section.size() - cursor.rest().size();
}

size_t EventDecoder::checked_shape(uint64_t index) const {
  if (index >= shapes_.size()) {
    throw Malformed("a record names a shape that is not defined");
  }
  return index;
}

void EventDecoder::read_op(unsigned tag, Cursor& cursor) {
  Op op{};
  op.link = static_cast<CallLink>(tag & op_tag::kCallMask);
  if (op.link > CallLink::kNumber) {
    throw Malformed("an operation has no known link to its call");
  }
  const size_t shape = checked_shape(cursor.take_varint());
  op.number = take_difference(cursor, running_.op);
  op.position = static_cast<uint32_t>(cursor.take_varint());
  op.seq = take_difference(cursor, running_.shapes[shape].seq);
  op.count = take_difference(cursor, running_.shapes[shape].count);
  op.peer = cursor.take_int();
  op.host_ns = take_difference(cursor, running_.host_ns);
  op.call_number = op.link == CallLink::kNumber ? cursor.take_int() : kUnknown;
  op.user_tag = (tag & op_tag::kUserTag) != 0 ? cursor.take_int() : 0;
  if ((tag & op_tag::kExtended) != 0) {
    cursor.take_bytes();
  }

  const auto peer = static_cast<int32_t>(op.peer);
  records.ops.emplace_back() = {
      op.number,   op.seq,         op.count,       op.host_ns, step_,
      op.user_tag, op.call_number, shapes_[shape], peer,       static_cast<int32_t>(op.position),
      op.link};
  totals.first_ops += op.link == CallLink::kNumber ? 0 : 1;
  totals.latest_op = op.number;
  totals.latest_call_ns = std::max(totals.latest_call_ns, op.host_ns);
  totals.largest_peer = std::max(totals.largest_peer, peer);
}

void EventDecoder::read_channel(unsigned tag, Cursor& cursor) {
  namespace bits = channel_tag;
  const unsigned op_bits = tag & bits::kOpMask;
  if (op_bits > bits::kOpFollows) {
    throw Malformed("a channel names its operation in no known way");
  }
  const int64_t op = running_.channel_op =
      plus(running_.channel_op, op_bits == bits::kOpFollows ? cursor.take_int() : op_bits);
  switch (tag & bits::kChannelMask) {
    case bits::kNextChannel:
      ++running_.channel;
      break;
    case bits::kChannelZero:
      running_.channel = 0;
      break;
    case bits::kChannelFollows:
      running_.channel = cursor.take_byte();
      break;
    default:
      break;
  }
  const int64_t time = take_difference(cursor, running_.channel_time);
  if ((tag & bits::kExtended) != 0) {
    cursor.take_bytes();
  }

  std::vector<ChannelRecord>& channels = records.channels;
  uint32_t* row = &latest_open(running_.channel);
  if ((tag & bits::kEnd) == 0) {
    const uint32_t earlier = std::exchange(*row, static_cast<uint32_t>(channels.size()));
    channels.emplace_back() = {op, time, kUnknown, running_.channel, earlier};
    ++totals.first_channels;
    totals.first_started_op = std::min(totals.first_started_op, op);
    totals.last_started_op = std::max(totals.last_started_op, op);
    return;
  }
  for (size_t n_tried = 0; *row != kNoRow && n_tried < kMaxOpenPerChannel; ++n_tried) {
    ChannelRecord& open = channels[*row];
    if (open.op == op) {
      open.end = time;
      *row = open.earlier_open;
      return;
    }
    row = &open.earlier_open;
  }
  ++totals.stray_ends;
  // NCCL 2.26 to 2.30 may skip the start of a short kernel's channel, and then ends an older one for a second time.
  if (op >= totals.first_started_op) {
    totals.skipped_op = plus(std::max(totals.skipped_op, totals.last_started_op), 1);
  }
}

__attribute__((noinline)) void EventDecoder::read_detail(size_t kind, std::string_view body, Interner& shapes) {
  if (kind == static_cast<size_t>(Detail::kShape)) {
    check_fields(body);
    shapes_.push_back(shapes.intern(body));
    running_.shapes.emplace_back();
    return;
  }
  if (kind >= kDetailLayouts.size()) {
    return;
  }
  // The last place takes any values that a newer writer has added, and is then given to the text.
  Cursor cursor(body);
  const size_t width = detail_width(kind);
  std::array<int64_t, detail_width(static_cast<size_t>(Detail::kTransfer))> row{};  // No kind is wider.
  row.fill(kUnknown);
  const uint64_t count = cursor.take_varint();
  for (uint64_t i = 0; i < count; ++i) {
    row.at(std::min<size_t>(i, width - 1)) = cursor.take_int();
  }
  switch (static_cast<Detail>(kind)) {
    case Detail::kCall:
      records.calls.push_back({row[0], row[2], row[3], row[4], row[5], row[6], row[7],
                               shapes_[checked_shape(static_cast<uint64_t>(row[1]))]});
      ++totals.first_ops;
      totals.latest_call_ns = std::max(totals.latest_call_ns, row[2]);
      break;
    case Detail::kCancel:
      records.cancelled_calls.push_back(row[0]);
      --totals.first_ops;
      break;
    case Detail::kAnchor:
      records.anchors.push_back({row[0], row[1]});
      break;
    case Detail::kStep:
      step_ = row[0];
      break;
    default:
      row.at(width - 1) = cursor.done() ? -1 : static_cast<int64_t>(records.texts.size());
      if (!cursor.done()) {
        records.texts.emplace_back(cursor.rest());
      }
      records.details[kind].insert(records.details[kind].end(), row.begin(), row.begin() + width);
  }
}

}  // namespace ncclprof::format
