// The terms of NCCL's profiler interface that all versions share: event types, states, names, and the Event struct.
//
// Code outside csrc/abi/ never compares version numbers. It asks the predicates here, such as `has_gpu_timer`.
//
// To add an ABI version that has the same events:
// - Raise kNewest, and add the version to `types_of`.
// - Add its line to NCCL_PROF_EXPORT_PROFILERS in exports.h.
// - If a struct has changed, update layouts.h and translate.h.
// - If a function's signature has changed, update signatures.h, caller.h and listener.h.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace ncclprof::abi {

// The newest version of the ABI that is supported.
constexpr int kNewest = 8;
constexpr int kSuccess = 0;

// The types of event. Each value is also the type's bit in the activation mask, by which a plugin asks for events.
enum Type : uint32_t {  // NOLINT(performance-enum-size): as wide as the mask.
  kGroup = 1U << 0U,
  kColl = 1U << 1U,
  kP2p = 1U << 2U,
  kProxyOp = 1U << 3U,
  kProxyStep = 1U << 4U,
  kProxyCtrl = 1U << 5U,
  kKernelCh = 1U << 6U,
  kNetPlugin = 1U << 7U,
  kGroupApi = 1U << 8U,
  kCollApi = 1U << 9U,
  kP2pApi = 1U << 10U,
  kKernelLaunch = 1U << 11U,
  kCeColl = 1U << 12U,
  kCeSync = 1U << 13U,
  kCeBatch = 1U << 14U,
  kKernelPhase = 1U << 15U,
};

// The names of the types, in the order of their bits.
constexpr std::array<const char*, 16> kTypeNames = {
    "Group",    "Coll",    "P2p",    "ProxyOp",      "ProxyStep", "ProxyCtrl", "KernelCh", "NetPlugin",
    "GroupApi", "CollApi", "P2pApi", "KernelLaunch", "CeColl",    "CeSync",    "CeBatch",  "KernelPhase"};

// The states that NCCL reports for an event.
enum State : uint8_t {
  kOpSendPosted = 0,  // States 0 to 7 are a ProxyOp's, up to v3: four for a send, and four for a receive.
  kOpRecvPosted = 4,
  kLastOpProgressMark = 7,
  kSendGpuWait = 8,
  kSendWait = 9,
  kRecvWait = 10,
  kRecvFlushWait = 11,
  kRecvGpuWait = 12,
  kCtrlIdle = 13,
  kCtrlActive = 14,
  kCtrlSleep = 15,
  kCtrlWake = 16,
  kCtrlAppend = 17,
  kCtrlAppendEnd = 18,
  kOpInProgress = 19,
  kSendPeerWait = 20,
  kNetUpdate = 21,
  kKernelChStop = 22,
  kGroupStartReturned = 23,
  kGroupEndCalled = 24,
  kKernelPhaseStop = 31,
};

// The ids by which a NetPlugin event says which of NCCL's networks raised it.
constexpr int64_t kNetInfiniBand = 0x10001;
constexpr int64_t kNetSocket = 0x20001;

// Returns the mask of the event types that a version has.
constexpr uint32_t types_of(int version) {
  // The last type of each version. A version also has every type before its last.
  constexpr std::array<Type, kNewest> kLast = {kProxyCtrl,    kProxyCtrl, kNetPlugin,   kNetPlugin,
                                               kKernelLaunch, kCeBatch,   kKernelPhase, kKernelPhase};
  static_assert(kLast.back() != 0, "the newest version needs an entry");
  return (2 * kLast[version - 1]) - 1;
}
// Each of these predicates says whether a version of the ABI, or the NCCL that has it, behaves in a certain way.
constexpr bool passes_names_as_text(int version) { return version >= 2; }
constexpr bool has_gpu_timer(int version) { return version >= 4; }
// Says whether init names the communicator and the rank. Before v4, each Coll and P2p event names them instead.
constexpr bool init_has_identity(int version) { return version >= 4; }
// Says whether a ProxyStep's states carry its size. Before v4, the ProxyOp's states carry a running total instead.
constexpr bool steps_have_sizes(int version) { return version >= 4; }
// Says whether the proxy thread polls the GPU for the start and the end of each channel's work. It then needs a pool in
// /dev/shm. In later versions, a separate thread polls.
constexpr bool proxy_polls_channels(int version) { return version >= 3 && version <= 6; }
// NCCL 2.26 and 2.27 merge the polls of the sends, or the receives, that share a batch on a channel.
constexpr bool merges_polls(int version) { return version == 3 || version == 4; }
// Unless NCCL_ALLGATHERV_ENABLE is 0, NCCL 2.29 and 2.30 give Broadcast a path with no profiling.
constexpr bool can_fuse_broadcasts(int version) { return version == 6; }
// API events are GroupApi, CollApi, P2pApi and KernelLaunch. The first three mark the application's own calls.
constexpr bool has_api_events(int version) { return version >= 5; }
constexpr bool api_has_rank(int version) { return version >= 7; }
constexpr bool api_states_have_arguments(int version) { return version >= 7; }
constexpr bool has_user_tags(int version) { return version >= 7; }
// Says whether a send or a receive whose peer is the rank itself gets channel events.
constexpr bool self_has_channels(int version) { return version >= 7; }
// Says whether NCCL can put its own reading of the host's clock in each call to the plugin.
constexpr bool has_stamps(int version) { return version >= 8; }

// Returns whether NCCL raises an event of this type. It does if the mask has the type or any of its descendants.
constexpr bool is_raised(int version, Type type, uint32_t mask) {
  constexpr uint32_t kBelowTask = kProxyOp | kProxyStep | kNetPlugin | kKernelCh | kKernelPhase;
  constexpr uint32_t kBelowGroup = kColl | kP2p | kBelowTask;
  // The descendants of each type, in the order of the types' bits. The types that are not listed have none here.
  constexpr std::array<uint32_t, kTypeNames.size()> kBelow = {
      /*Group*/ kBelowGroup,
      /*Coll*/ kBelowTask,
      /*P2p*/ kBelowTask,
      /*ProxyOp*/ kProxyStep | kNetPlugin,
      /*ProxyStep*/ kNetPlugin,
      /*ProxyCtrl*/ 0,
      /*KernelCh*/ kKernelPhase,
      /*NetPlugin*/ 0,
      /*GroupApi*/ kCollApi | kP2pApi | kKernelLaunch | kGroup | kBelowGroup,
      /*CollApi*/ kColl | kBelowTask,
      /*P2pApi*/ kP2p | kBelowTask};
  constexpr uint32_t kCopyEngine = kCeColl | kCeSync | kCeBatch;
  // Asking for any copy-engine event also raises the CollApi event, and so its GroupApi event.
  mask |= (mask & types_of(version) & kCopyEngine) != 0 ? kCollApi : 0U;
  return (types_of(version) & type) != 0 &&
         (mask & types_of(version) & (type | kBelow[static_cast<size_t>(__builtin_ctz(type))])) != 0;
}

// Returns whether NCCL skips this type of event, and its descendants, when the parent's handle is null.
constexpr bool needs_parent(int version, uint64_t type) {
  return (type & (kCeSync | kCeBatch)) != 0 || (!has_api_events(version) && (type & (kColl | kP2p)) != 0);
}

// NCCL's names, in the order of its enums. ABI v1 passes the index, and later versions pass the text.
constexpr std::array<const char*, 8> kFuncs = {"Broadcast", "Reduce",   "AllGather", "ReduceScatter",
                                               "AllReduce", "SendRecv", "Send",      "Recv"};
constexpr std::array<const char*, 7> kAlgos = {"TREE",      "RING", "COLLNET_DIRECT", "COLLNET_CHAIN", "NVLS",
                                               "NVLS_TREE", "PAT"};
constexpr std::array<const char*, 3> kProtos = {"LL", "LL128", "SIMPLE"};
constexpr std::array<const char*, 12> kDtypes = {"ncclInt8",    "ncclUint8",    "ncclInt32",      "ncclUint32",
                                                 "ncclInt64",   "ncclUint64",   "ncclFloat16",    "ncclFloat32",
                                                 "ncclFloat64", "ncclBfloat16", "ncclFloat8e4m3", "ncclFloat8e5m2"};
constexpr std::array<uint8_t, kDtypes.size()> kDtypeBytes = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
// The number of warps that a stand-in for NCCL reports for each protocol.
constexpr std::array<uint8_t, kProtos.size()> kWarpsByProto = {16, 20, 17};

// Indexes into kFuncs and kDtypes.
constexpr uint8_t kBroadcast = 0;
constexpr uint8_t kAllGather = 2;
constexpr uint8_t kSend = 6;
constexpr uint8_t kRecv = 7;
constexpr uint8_t kInt8 = 0;
constexpr uint8_t kUint8 = 1;
constexpr bool is_p2p(uint8_t func) { return func >= kSend; }
// From v2 on, NCCL passes this text for uint8, and not "ncclUint8".
constexpr const char* kUnnamedDtype = "Unknown";

// One rank's membership of one communicator, as init describes it. Before v4, init gives none of this.
struct Membership {
  uint64_t comm_id = 0;
  const char* name = nullptr;
  int n_nodes = 0;
  int n_ranks = 0;
  int rank = -1;
};

// A descriptor of any type and version. Fields that the type or the version lacks stay zero.
struct Event {
  uint64_t type = 0;
  void* parent = nullptr;
  int rank = 0;
  uint64_t cpu_ns = 0;

  const char* comm_name = nullptr;
  uint64_t comm_id = 0;
  void* group = nullptr;
  const char* func = nullptr;
  const char* dtype = nullptr;
  const char* algo = nullptr;
  const char* proto = nullptr;
  const char* variant = nullptr;  // A kernel's variant, a phase's name or a sync strategy.
  uint64_t seq = 0;
  uint64_t count = 0;
  uint64_t user_tag = 0;
  void* stream = nullptr;
  int peer = 0;  // The peer of a send or a receive, or the root of a collective.
  uint8_t n_channels = 0;
  uint8_t n_warps = 0;
  bool symmetric = false;
  bool captured = false;
  int depth = 0;

  uint8_t channel = 0;
  uint8_t phase = 0;
  uint64_t timer = 0;

  int pid = 0;
  int steps = 0;  // A ProxyOp's count of steps, or a ProxyStep's number.
  int chunk_bytes = 0;
  bool is_send = false;
  int64_t net_id = 0;
  void* net_data = nullptr;
};

}  // namespace ncclprof::abi
