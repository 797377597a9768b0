// Writes one context's records. EventDecoder reads them. format/events.h defines contexts and shapes.
#pragma once

#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>

#include "format/events.h"
#include "format/fields.h"
#include "format/wire.h"

namespace ncclprof::format {

class EventEncoder {
 public:
  // Writes a shape, and returns the index by which operations refer to it.
  uint32_t shape(const Fields& fields) {
    put_byte(bytes_, static_cast<unsigned>(Detail::kShape));
    put_bytes(bytes_, fields.encoded());
    running_.shapes.emplace_back();
    return static_cast<uint32_t>(running_.shapes.size() - 1);
  }

  void op(const Op& op) {
    Running::PerShape& shape = running_.shapes[op.shape];
    put_byte(bytes_, op_tag::kBase | static_cast<unsigned>(op.link) | (op.user_tag != 0 ? op_tag::kUserTag : 0));
    put_varint(bytes_, op.shape);
    put_difference(op.number, running_.op);
    put_varint(bytes_, op.position);
    put_difference(op.seq, shape.seq);
    put_difference(op.count, shape.count);
    put_int(bytes_, op.peer);
    put_difference(op.host_ns, running_.host_ns);
    if (op.link == CallLink::kNumber) {
      put_int(bytes_, op.call_number);
    }
    if (op.user_tag != 0) {
      put_int(bytes_, op.user_tag);
    }
  }

  void channel(bool is_end, int64_t op, uint8_t channel, int64_t time) {
    namespace tag = channel_tag;
    const int64_t op_step = minus(op, std::exchange(running_.channel_op, op));
    const unsigned op_bits = op_step == 0 || op_step == 1 ? static_cast<unsigned>(op_step) : tag::kOpFollows;
    const unsigned channel_bits = code_channel(std::exchange(running_.channel, channel), channel);
    put_byte(bytes_, tag::kBase | (is_end ? tag::kEnd : 0) | channel_bits | op_bits);
    if (op_bits == tag::kOpFollows) {
      put_int(bytes_, op_step);
    }
    if (channel_bits == tag::kChannelFollows) {
      put_byte(bytes_, channel);
    }
    put_difference(time, running_.channel_time);
  }

  // Writes any other record. `values` are in the order of the kind's columns in kDetailLayouts.
  void detail(Detail kind, std::initializer_list<int64_t> values, std::string_view text = {}) {
    std::string body;
    put_varint(body, values.size());
    for (const int64_t value : values) {
      put_int(body, value);
    }
    put_byte(bytes_, static_cast<unsigned>(kind));
    put_bytes(bytes_, body.append(text));
  }

  [[nodiscard]] size_t pending_bytes() const { return bytes_.size(); }

  // Moves what has been encoded into an `events` payload.
  void take_section(uint32_t context, std::string& payload) {
    put_varint(payload, context);
    put_bytes(payload, bytes_);
    bytes_.clear();
  }

 private:
  static unsigned code_channel(uint8_t previous, uint8_t channel) {
    if (channel == static_cast<uint8_t>(previous + 1)) {
      return channel_tag::kNextChannel;
    }
    if (channel == previous) {
      return channel_tag::kSameChannel;
    }
    return channel == 0 ? channel_tag::kChannelZero : channel_tag::kChannelFollows;
  }

  void put_difference(int64_t value, int64_t& running) { put_int(bytes_, minus(value, std::exchange(running, value))); }

  Running running_;
  std::string bytes_;
};

}  // namespace ncclprof::format
