#include "tape/lines.h"

#include <cstring>
#include <utility>

namespace ncclprof::tape {
namespace {

constexpr size_t kMaxTextBytes = 255;

// Returns the length of the multi-byte UTF-8 sequence at the start of the text, or 0 if it is not valid.
size_t sequence_length(std::string_view text) {
  const auto byte = [&](size_t i) { return i < text.size() ? static_cast<uint8_t>(text[i]) : uint8_t{0}; };
  const auto length = static_cast<size_t>(__builtin_clz(~(uint32_t{byte(0)} << 24U)));
  uint32_t code = byte(0) & (0x7FU >> length);
  for (size_t i = 1; i < length; ++i) {
    if ((byte(i) & 0xC0U) != 0x80U) {
      return 0;
    }
    code = (code << 6U) | (byte(i) & 0x3FU);
  }
  constexpr std::array<uint32_t, 5> kMinCodePoint = {0, 0, 0x80, 0x800, 0x10000};
  const bool is_surrogate = code >= 0xD800 && code < 0xE000;
  return length >= 2 && length <= 4 && code >= kMinCodePoint[length] && code < 0x110000 && !is_surrogate ? length : 0;
}

// Returns the text as a JSON string. A byte that is not valid UTF-8 becomes the character with the same number.
std::string quoted(std::string_view text) {
  std::string out = "\"";
  while (!text.empty()) {
    const auto first = static_cast<uint8_t>(text.front());
    const size_t length = first < 0x80 ? 1 : sequence_length(text);
    // The tape's reader counts brackets to reject nested values, so opening brackets are escaped too.
    if (length == 0 || first < ' ' || std::strchr("\"\\[{", first) != nullptr) {
      constexpr std::string_view kHex = "0123456789abcdef";
      out.append("\\u00").append({kHex[first >> 4U], kHex[first & 15U]});
    } else {
      out.append(text.substr(0, length));
    }
    text.remove_prefix(length == 0 ? 1 : length);
  }
  return out + '"';
}

}  // namespace

Line& Line::begin(const char* call) {
  out_ = "{\"t\":" + std::to_string(time_ns_);
  return number("thread", thread_).text("call", call);
}

std::string Line::end() { return std::move(out_.append("}\n")); }

Line& Line::raw(const char* key, std::string_view value) {
  out_.append(",\"").append(key).append("\":").append(value);
  return *this;
}

Line& Line::text(const char* key, const char* value) {
  return raw(key, value != nullptr ? quoted({value, strnlen(value, kMaxTextBytes)}) : "null");
}

Line& Line::stamp(uint64_t cpu_ns) {
  return abi::has_stamps(version_) ? number("tsCpu", cpu_ns).number("tsCpuUncertainty", 0) : *this;
}

std::string Line::init(const void* context, const abi::Membership& comm, int pid, uint32_t mask) {
  begin("init").number("abi", version_).number("pid", pid).pointer("context", context).number("mask", mask);
  if (abi::init_has_identity(version_)) {
    number("commId", comm.comm_id).text("commName", comm.name);
    number("nNodes", comm.n_nodes).number("nRanks", comm.n_ranks).number("rank", comm.rank);
  }
  return end();
}

void Line::add_call(const abi::Event& event) {
  text("func", event.func).number("count", event.count).text("datatype", event.dtype);
  if (event.type != abi::kP2pApi) {
    number(event.type == abi::kP2p ? "peer" : "root", event.peer);
  }
  if (abi::has_user_tags(version_)) {
    number("userTag", event.user_tag);
  }
}

void Line::add_task(const abi::Event& event) {
  if (!abi::init_has_identity(version_)) {
    text("name", event.comm_name).number("commHash", event.comm_id);
  }
  add_call(event);
  if (event.type == abi::kColl || abi::init_has_identity(version_)) {
    number("nChannels", event.n_channels);
  }
  if (abi::has_api_events(version_)) {
    pointer("parentGroup", event.group);
  }
  if (event.type == abi::kColl) {
    number("seqNumber", event.seq).number("nWarps", event.n_warps).text("algo", event.algo).text("proto", event.proto);
  }
  if (event.type == abi::kColl && abi::has_user_tags(version_)) {
    text("kernelVariant", event.variant).number("isSymColl", event.symmetric);
  }
}

void Line::add_details(const abi::Event& event) {
  if (event.type == abi::kColl || event.type == abi::kP2p) {
    add_task(event);
  } else if (event.type == abi::kCollApi || event.type == abi::kP2pApi) {
    add_call(event);
    pointer("stream", event.stream).number("graphCaptured", event.captured);
  } else if (event.type == abi::kCeColl) {
    add_call(event);
    number("seqNumber", event.seq).text("syncStrategy", event.variant).pointer("stream", event.stream);
  } else if (event.type == abi::kKernelCh) {
    number("channelId", event.channel);
    if (abi::has_gpu_timer(version_)) {
      number("pTimer", event.timer);
    }
  } else if (event.type == abi::kProxyOp) {
    number("pid", event.pid).number("channelId", event.channel).number("peer", event.peer);
    number("nSteps", event.steps).number("chunkSize", event.chunk_bytes).number("isSend", event.is_send);
  } else if (event.type == abi::kProxyStep) {
    number("step", event.steps);
  } else if (event.type == abi::kNetPlugin) {
    number("id", event.net_id);
  } else if (event.type == abi::kGroupApi) {
    number("graphCaptured", event.captured).number("groupDepth", event.depth);
  } else if (event.type == abi::kKernelLaunch) {
    pointer("stream", event.stream);
  } else if (event.type == abi::kKernelPhase) {
    number("channelId", event.channel).number("phaseId", event.phase).text("phaseName", event.variant);
    number("pTimer", event.timer);
  }
}

std::string Line::start(const void* context, const void* handle, const abi::Event& event) {
  begin("start").pointer("context", context).pointer("handle", handle);
  text("type", abi::kTypeNames.at(static_cast<size_t>(__builtin_ctzll(event.type))));
  pointer("parent", event.parent).number("rank", event.rank).stamp(event.cpu_ns);
  add_details(event);
  return end();
}

std::string Line::state(const void* handle, const abi::StateChange& change) {
  begin("state").pointer("handle", handle).number("state", change.state).stamp(change.cpu_ns);
  if (!change.has_arguments) {
    raw("args", "null");
  } else if (change.state <= abi::kLastOpProgressMark) {
    number("transSize", change.value).number("steps", change.steps);
  } else if (change.state <= abi::kRecvGpuWait || change.state == abi::kSendPeerWait) {
    number("transSize", change.value);
  } else if (change.state <= abi::kCtrlAppendEnd) {
    number("appendedProxyOps", static_cast<uint32_t>(change.value));
  } else if (change.state == abi::kKernelChStop || change.state == abi::kKernelPhaseStop) {
    number("pTimer", change.value);
  }
  return end();
}

std::string Line::stop(const void* handle, uint64_t cpu_ns) {
  return begin("stop").pointer("handle", handle).stamp(cpu_ns).end();
}

std::string Line::finalize(const void* context) { return begin("finalize").pointer("context", context).end(); }

}  // namespace ncclprof::tape
