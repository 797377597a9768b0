// Writes and reads fields, which are the keyed values in which everything rare is stored. A field starts with a varint:
// twice its key for a number, and one more than that for bytes. See docs/internals/trace-format.md.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

#include "format/wire.h"

namespace ncclprof::format {

// Stored traces depend on these numbers. Add keys at the end, here and in kKeyNames.
enum class Key : uint8_t {
  kStream = 1,
  kSegment,
  kBeginNs,
  kUnixNs,
  kStartedNs,
  kHost,
  kClockId,
  kPid,
  kRunId,
  kJobId,
  kAttempt,
  kLauncherRank,
  kLauncherSize,
  kNcclVersion,
  kPluginVersion,
  kSource,
  kSample,
  kMinBytes,
  kEvictedParts,
  kNowNs,
  kExited,
  kWarnings,
  kContext,
  kAbi,
  kMask,
  kCommId,
  kName,
  kRank,
  kNRanks,
  kNNodes,
  kDevice,
  kGpuUuid,
  kGpuBus,
  kGpuName,
  kThread,
  kClosedNs,
  kWrittenOps,
  kWrittenChannels,
  kWrittenOthers,
  kBufferFullOps,
  kBufferFullChannels,
  kBufferFullOthers,
  kWriteFailedOps,
  kWriteFailedChannels,
  kWriteFailedOthers,
  kSampledOps,
  kSampledChannels,
  kSampledOthers,
  kMinBytesOps,
  kMinBytesChannels,
  kMinBytesOthers,
  kUnmatchedOps,
  kUnmatchedChannels,
  kUnmatchedOthers,
  kLastIssued,
  kLastFinished,
  kOldestUnfinished,
  kFunc,
  kDtype,
  kAlgo,
  kProto,
  kApiDtype,
  kVariant,
  kNChannels,
  kNWarps,
  kFlags,
  kCudaStream,
  kOp,
  kSeq,
  kCount,
  kPeer,
  kHostNs,
  kChannelsStarted,
  kChannelsEnded,
  kDoubtfulOp,
  kPreviousCrc,
  kReserve,
  kPausedOps,
  kPausedChannels,
  kPausedOthers,
  kRegion,
  kEnd,
};

constexpr std::array kKeyNames = {"",
                                  "stream",
                                  "segment",
                                  "begin_ns",
                                  "unix_ns",
                                  "started_ns",
                                  "host",
                                  "clock_id",
                                  "pid",
                                  "run_id",
                                  "job_id",
                                  "attempt",
                                  "launcher_rank",
                                  "launcher_size",
                                  "nccl_version",
                                  "plugin_version",
                                  "source",
                                  "sample",
                                  "min_bytes",
                                  "evicted_parts",
                                  "now_ns",
                                  "exited",
                                  "warnings",
                                  "context",
                                  "abi",
                                  "mask",
                                  "comm_id",
                                  "name",
                                  "rank",
                                  "n_ranks",
                                  "n_nodes",
                                  "device",
                                  "gpu_uuid",
                                  "gpu_bus",
                                  "gpu_name",
                                  "thread",
                                  "closed_ns",
                                  "written_ops",
                                  "written_channels",
                                  "written_others",
                                  "buffer_full_ops",
                                  "buffer_full_channels",
                                  "buffer_full_others",
                                  "write_failed_ops",
                                  "write_failed_channels",
                                  "write_failed_others",
                                  "sampled_ops",
                                  "sampled_channels",
                                  "sampled_others",
                                  "min_bytes_ops",
                                  "min_bytes_channels",
                                  "min_bytes_others",
                                  "unmatched_ops",
                                  "unmatched_channels",
                                  "unmatched_others",
                                  "last_issued",
                                  "last_finished",
                                  "oldest_unfinished",
                                  "func",
                                  "dtype",
                                  "algo",
                                  "proto",
                                  "api_dtype",
                                  "variant",
                                  "n_channels",
                                  "n_warps",
                                  "flags",
                                  "cuda_stream",
                                  "op",
                                  "seq",
                                  "count",
                                  "peer",
                                  "host_ns",
                                  "channels_started",
                                  "channels_ended",
                                  "doubtful_op",
                                  "previous_crc",
                                  "reserve",
                                  "paused_ops",
                                  "paused_channels",
                                  "paused_others",
                                  "region"};
static_assert(kKeyNames.size() == static_cast<size_t>(Key::kEnd));

// Encodes fields, one for each call.
class Fields {
 public:
  Fields& number(Key key, int64_t value) {
    put_varint(bytes_, 2 * static_cast<uint64_t>(key));
    put_int(bytes_, value);
    return *this;
  }
  // A negative value is unknown, and is left out.
  Fields& if_known(Key key, int64_t value) { return value < 0 ? *this : number(key, value); }
  Fields& unless_zero(Key key, int64_t value) { return value == 0 ? *this : number(key, value); }

  // Empty ones are left out.
  Fields& bytes(Key key, std::string_view value) {
    if (!value.empty()) {
      put_varint(bytes_, (2 * static_cast<uint64_t>(key)) + 1);
      put_bytes(bytes_, value);
    }
    return *this;
  }
  Fields& text(Key key, std::string_view value) { return bytes(key, value.substr(0, kMaxText)); }
  Fields& text(Key key, const char* value) { return value == nullptr ? *this : text(key, std::string_view(value)); }

  [[nodiscard]] const std::string& encoded() const { return bytes_; }

  static constexpr size_t kMaxText = 255;

 private:
  std::string bytes_;
};

// Calls on_number(Key, int64_t) or on_bytes(Key, string_view) for each field with a known key.
template <class OnNumber, class OnBytes>
void read_fields(std::string_view encoded, OnNumber on_number, OnBytes on_bytes) {
  for (Cursor cursor(encoded); !cursor.done();) {
    const uint64_t head = cursor.take_varint();
    const bool known = head / 2 > 0 && head / 2 < kKeyNames.size();
    if (head % 2 == 0) {
      if (const int64_t value = cursor.take_int(); known) {
        on_number(static_cast<Key>(head / 2), value);
      }
    } else if (const std::string_view value = cursor.take_bytes(); known) {
      on_bytes(static_cast<Key>(head / 2), value);
    }
  }
}

// Throws Malformed if the fields cannot be parsed.
inline void check_fields(std::string_view encoded) {
  read_fields(encoded, [](Key, int64_t) {}, [](Key, std::string_view) {});
}

// Returns the last number with this key, or `otherwise` if there is none. Throws Malformed.
inline int64_t find_number(std::string_view encoded, Key wanted, int64_t otherwise = kUnknown) {
  read_fields(
      encoded, [&](Key key, int64_t value) { otherwise = key == wanted ? value : otherwise; },
      [](Key, std::string_view) {});
  return otherwise;
}

}  // namespace ncclprof::format
