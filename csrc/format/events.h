// Defines the records of an `events` block, for the encoder and the decoder. See docs/internals/trace-format.md.
//
// A context holds a process's records for one rank of one communicator. A shape holds what many operations have in
// common, such as their function and data type. A segment is a piece of a file that can be read alone.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

namespace ncclprof::format {

constexpr uint32_t kMaxContexts = 1U << 17U;

enum ShapeFlag : uint8_t { kP2pFlag = 1, kReplayFlag = 2, kCopyEngineFlag = 4, kSymmetricFlag = 8 };

// The first byte of an operation has the bits 0100xtcc: x says that an extension follows, t that there is a user tag,
// and cc is a CallLink.
namespace op_tag {
constexpr unsigned kBase = 0x40;
constexpr unsigned kKindMask = 0xF0;
constexpr unsigned kExtended = 0x08;
constexpr unsigned kUserTag = 0x04;
constexpr unsigned kCallMask = 0x03;
}  // namespace op_tag

// Says where the time of an operation's API call is: nowhere (kNone), in this record's `host_ns` (kInline), or in a
// separate `call` record that `call_number` names (kNumber).
enum class CallLink : uint8_t { kNone, kInline, kNumber };

// The first byte of a channel's start or end has the bits 1e0xccoo: e marks an end, and x says that an extension
// follows. cc and oo give the channel and the operation, relative to those of the previous such record.
namespace channel_tag {
constexpr unsigned kBase = 0x80;
constexpr unsigned kKindMask = 0xA0;
constexpr unsigned kEnd = 0x40;
constexpr unsigned kExtended = 0x10;
constexpr unsigned kChannelMask = 0x0C;
constexpr unsigned kNextChannel = 0x00;
constexpr unsigned kSameChannel = 0x04;
constexpr unsigned kChannelZero = 0x08;
constexpr unsigned kChannelFollows = 0x0C;
constexpr unsigned kOpMask = 0x03;
constexpr unsigned kOpFollows = 0x02;  // 0 and 1 are the difference itself.
}  // namespace channel_tag

// The first byte of any other record.
enum class Detail : uint8_t {
  kShape = 1,
  kCall,
  kCancel,
  kAnchor,
  kTransfer,
  kNetRequests,
  kPhaseStart,
  kPhaseEnd,
  kLaunchStart,
  kLaunchEnd,
  kProxyState,
  kStep,
  kGpuSamples,
  kPcSamples,
  kEnd,
};
constexpr unsigned kDetailLimit = 0x40;

struct DetailLayout {
  const char* name;
  const char* columns;  // Separated by spaces.
};

// Names the values of each kind of record, indexed by Detail. Columns may be added at the end.
constexpr std::array<DetailLayout, static_cast<size_t>(Detail::kEnd)> kDetailLayouts = {{
    {"", ""},
    {"", ""},
    {"call", "number shape call_ns count root user_tag seq step"},
    {"cancel", "number"},
    {"anchor", "host_ns gpu_time"},
    {"transfer",
     "id op channel peer is_send steps start_ns end_ns bytes steps_done state send_gpu_wait_ns peer_wait_ns "
     "send_wait_ns recv_wait_ns flush_wait_ns recv_gpu_wait_ns timed_steps origin_pid origin_context"},
    {"net_requests", "transfer kind device endpoint opcode requests bytes busy_ns"},
    {"phase_start", "id op channel phase gpu_time"},
    {"phase_end", "id gpu_time"},
    {"launch_start", "id host_ns cuda_stream"},
    {"launch_end", "id host_ns"},
    {"proxy_state", "host_ns state appended"},
    {"step", "step"},
    {"gpu_samples", "device host_ns unix_ns overflows"},
    {"pc_samples", "device host_ns module dropped"},
}};

struct Op {
  uint32_t shape;     // An index into the segment's shapes.
  uint32_t position;  // How many operations come before it in its kernel.
  int64_t number;     // A context's operations are numbered from 1, in the order of enqueueing.
  int64_t seq;
  int64_t count;
  int64_t peer;
  int64_t host_ns;
  CallLink link;
  int64_t call_number;
  int64_t user_tag;
};

// Most values are written as the difference from the previous one. This holds the previous values of one context. They
// start again in each segment.
struct Running {
  struct PerShape {
    int64_t seq = 0;
    int64_t count = 0;
  };
  int64_t op = 0;
  int64_t host_ns = 0;
  int64_t channel_op = 0;
  int64_t channel_time = 0;
  uint8_t channel = 0;
  std::vector<PerShape> shapes;
};

}  // namespace ncclprof::format
