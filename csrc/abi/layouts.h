// The memory layouts of NCCL's profiler ABI, v1 to v8, on 64-bit Linux.
//
// They are declared here so that the build needs none of NCCL's headers. A struct named ...V4 applies from v4 until
// the next such struct. The assertions at the end pin the offsets, and tests/integration/plugin/test_abi.py checks them
// independently.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

namespace ncclprof::abi {

struct CollV1 {
  const char* comm_name;
  uint64_t comm_id;
  uint64_t seq;
  uint8_t func;
  void* send;
  void* recv;
  size_t count;
  int root;
  uint8_t dtype;
  uint32_t op;
  size_t traffic;
  uint8_t n_channels;
  uint8_t n_warps;
  uint8_t algo;
  uint8_t proto;
  int is_collnet;
  int is_nvls;
};

struct CollV2 {
  const char* comm_name;
  uint64_t comm_id;
  uint64_t seq;
  const char* func;
  void* send;
  void* recv;
  size_t count;
  int root;
  const char* dtype;
  size_t traffic;
  uint8_t n_channels;
  uint8_t n_warps;
  const char* algo;
  const char* proto;
};

struct CollV3 {
  const char* comm_name;
  uint64_t comm_id;
  uint64_t seq;
  const char* func;
  void* send;
  void* recv;
  size_t count;
  int root;
  const char* dtype;
  uint8_t n_channels;
  uint8_t n_warps;
  const char* algo;
  const char* proto;
};

// From v4 on, the structs only gain fields at their ends. An older NCCL's descriptor does not have those fields, so
// each may be used only from the version in its comment.
struct CollV4 {
  uint64_t seq;
  const char* func;
  void* send;
  void* recv;
  size_t count;
  int root;
  const char* dtype;
  uint8_t n_channels;
  uint8_t n_warps;
  const char* algo;
  const char* proto;
  void* group;          // v5
  const char* variant;  // v7
  uint8_t symmetric;    // v7
  uint64_t user_tag;    // v7
};

struct P2pV1 {
  const char* comm_name;
  uint64_t comm_id;
  uint8_t func;
  void* buffer;
  uint8_t dtype;
  size_t count;
  int peer;
};

struct P2pV2 {
  const char* comm_name;
  uint64_t comm_id;
  const char* func;
  void* buffer;
  const char* dtype;
  size_t count;
  int peer;
};

struct P2pV4 {
  const char* func;
  void* buffer;
  const char* dtype;
  size_t count;
  int peer;
  uint8_t n_channels;
  void* group;        // v5
  uint64_t user_tag;  // v7
};

struct ProxyOp {
  int pid;
  uint8_t channel;
  int peer;
  int steps;
  int chunk_bytes;
  int is_send;
};

struct KernelCh {
  uint8_t channel;
  uint64_t timer;  // v4
};

struct NetPlugin {
  int64_t id;
  void* data;
};

struct GroupApi {
  uint8_t captured;
  int depth;
};

struct CollApi {
  const char* func;
  size_t count;
  const char* dtype;
  int root;
  void* stream;
  uint8_t captured;
  uint64_t user_tag;  // v7
};

struct P2pApi {
  const char* func;
  size_t count;
  const char* dtype;
  void* stream;
  uint8_t captured;
  uint64_t user_tag;  // v7
};

struct CeColl {
  uint64_t seq;
  const char* func;
  void* send;
  void* recv;
  size_t count;
  int root;
  const char* dtype;
  const char* sync_strategy;
  uint8_t intra_batch_sync;
  uint32_t batch_size;
  uint32_t n_batches;
  uint32_t ce_seq;
  void* stream;
  uint64_t user_tag;  // v7
};

struct KernelPhase {
  uint8_t channel;
  uint8_t phase;
  const char* name;
  uint64_t timer;
};

// The part of a descriptor that depends on the event's type.
template <int V>
union Details {
  std::conditional_t<V == 1, CollV1, std::conditional_t<V == 2, CollV2, std::conditional_t<V == 3, CollV3, CollV4>>>
      coll;
  std::conditional_t<V == 1, P2pV1, std::conditional_t<(V < 4), P2pV2, P2pV4>> p2p;
  ProxyOp proxy_op;
  int step;
  KernelCh kernel_ch;
  NetPlugin net;
  GroupApi group_api;
  CollApi coll_api;
  P2pApi p2p_api;
  void* launch_stream;
  CeColl ce_coll;
  KernelPhase phase;
};

// A host time that NCCL takes itself, from v8 on.
struct Stamp {
  uint64_t cpu_ns;
  uint64_t uncertainty_ns;
};

// Describes an event when it starts.
template <int V, bool HasStamp = (V >= 8)>
struct Descriptor {
  std::conditional_t<(V < 5), uint8_t, uint64_t> type;
  void* parent;
  int rank;
  Details<V> as;
};

template <int V>
struct Descriptor<V, true> {
  uint64_t type;
  void* parent;
  int rank;
  Stamp stamp;
  Details<V> as;
};

struct ProxyProgress {
  size_t bytes;
  int steps;  // Up to v3 only.
};

// The argument of a change of state. The state decides which member is used.
union StateValue {
  ProxyProgress progress;
  int appended;
  void* net_data;
  uint64_t timer;
};

template <int V, bool HasStamp = (V >= 8)>
struct StateArguments {
  StateValue as;
};

template <int V>
struct StateArguments<V, true> {
  Stamp stamp;
  StateValue as;
};

// A NetPlugin event points to one of the two structs below if the first byte of its data has this value.
constexpr uint8_t kNetDetails = 1;

struct InfiniBandRequest {
  uint8_t type;
  alignas(8) int device;
  uint64_t id;
  int opcode;
  int queue_pair;
  size_t bytes;
};

struct SocketRequest {
  uint8_t type;
  alignas(8) int fd;
  int opcode;
  size_t bytes;
};

// What a v8 plugin asks of NCCL at init.
struct Config {
  uint32_t cpu_clock;  // 0 none, 1 monotonic, 2 realtime
  uint32_t gpu_clock_sync;
};

using Logger = void (*)(int level, unsigned long subsystem, const char* file, int line, const char* format, ...);
using InitV1 = int (*)(void** context, int* mask);
using InitV4 = int (*)(void** context, int* mask, const char* name, uint64_t id, int nodes, int ranks, int rank,
                       Logger);
using InitV5 = int (*)(void** context, uint64_t id, int* mask, const char* name, int nodes, int ranks, int rank,
                       Logger);
using InitV8 = int (*)(void** context, uint64_t id, int* mask, const char* name, int nodes, int ranks, int rank, Logger,
                       Config*);

// The table of functions that a plugin exports as ncclProfiler_vV. NCCL calls `start`, `stop` and `state` startEvent,
// stopEvent and recordEventState.
template <int V>
struct Profiler {
  const char* name;
  std::conditional_t<(V < 4), InitV1, std::conditional_t<V == 4, InitV4, std::conditional_t<(V < 8), InitV5, InitV8>>>
      init;
  int (*start)(void* context, void** handle, Descriptor<V>*);
  std::conditional_t<(V < 8), int (*)(void* handle), int (*)(void* handle, Descriptor<V>*)> stop;
  int (*state)(void* handle, int state, StateArguments<V>*);
  int (*finalize)(void* context);
};

static_assert(sizeof(void*) == 8, "NCCL runs on 64-bit systems only");
static_assert(offsetof(Descriptor<1>, as) == 24 && offsetof(Descriptor<7>, as) == 24);
static_assert(offsetof(Descriptor<8>, stamp) == 24 && offsetof(Descriptor<8>, as) == 40);
static_assert(offsetof(StateArguments<8>, as) == 16);
static_assert(offsetof(CollV1, count) == 48 && offsetof(CollV1, dtype) == 60 && offsetof(CollV1, algo) == 82);
static_assert(offsetof(CollV2, n_channels) == 80 && offsetof(CollV2, proto) == 96);
static_assert(offsetof(CollV3, n_channels) == 72 && offsetof(CollV3, proto) == 88);
static_assert(offsetof(CollV4, n_channels) == 56 && offsetof(CollV4, group) == 80 && offsetof(CollV4, user_tag) == 104);
static_assert(offsetof(P2pV1, peer) == 48 && offsetof(P2pV2, peer) == 48);
static_assert(offsetof(P2pV4, n_channels) == 36 && offsetof(P2pV4, group) == 40);
static_assert(offsetof(ProxyOp, is_send) == 20 && offsetof(KernelCh, timer) == 8);
static_assert(offsetof(CollApi, captured) == 40 && offsetof(P2pApi, captured) == 32);
static_assert(offsetof(CeColl, stream) == 80 && offsetof(KernelPhase, timer) == 16);
static_assert(offsetof(InfiniBandRequest, device) == 8 && offsetof(InfiniBandRequest, bytes) == 32);
static_assert(offsetof(SocketRequest, fd) == 8 && offsetof(SocketRequest, bytes) == 16);
static_assert(sizeof(Profiler<1>) == 48 && sizeof(Profiler<8>) == 48);

}  // namespace ncclprof::abi
