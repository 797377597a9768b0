#include "plugin/shared_memory.h"

#include <dirent.h>
#include <sys/statvfs.h>

#include <algorithm>
#include <map>
#include <memory>

#include "plugin/context.h"

namespace ncclprof::plugin {
namespace {

constexpr uint64_t kMiB = 1U << 20U;
// NCCL keeps a pool of proxy operations in /dev/shm for each rank of each communicator on the host.
constexpr uint64_t kBytesPerRank = 36 * kMiB;
// At least this much is always required, because ranks that NCCL places on separate nodes may still share one /dev/shm.
constexpr uint64_t kMinBytes = 128 * kMiB;
// Before ABI v4, init does not say how many ranks there are.
constexpr int kUsualRanksPerHost = 8;
// With multi-node NVLink, NCCL calls a whole rack one node. No host has more GPUs than this, so a
// larger node is such a rack, and the hosts of an NVL72 rack have four GPUs each.
constexpr int kMaxGpusPerHost = 16;
constexpr int kGpusPerRackHost = 4;

// Returns 0 if NVIDIA's driver does not say. Unlike CUDA's count, this ignores CUDA_VISIBLE_DEVICES.
int count_gpus_of_host() {
  const std::unique_ptr<DIR, int (*)(DIR*)> folder(opendir("/proc/driver/nvidia/gpus"), closedir);
  int count = 0;
  // NOLINTNEXTLINE(concurrency-mt-unsafe): no other thread has this stream.
  for (const dirent* entry = nullptr; folder && (entry = readdir(folder.get())) != nullptr;) {
    count += entry->d_name[0] != '.' ? 1 : 0;
  }
  return count;
}

// Estimates how many of a communicator's ranks run on this host. An argument of 0 is unknown.
int ranks_on_host(int n_ranks, int n_nodes, int n_gpus) {
  if (n_nodes <= 0) {
    return n_gpus > 0 ? n_gpus : kUsualRanksPerHost;
  }
  const int per_node = std::max(n_ranks / n_nodes, 1);
  if (n_gpus > 0) {
    return std::min(per_node, n_gpus);
  }
  return per_node > kMaxGpusPerHost ? kGpusPerRackHost : per_node;
}

// Returns the free space to require. NCCL may allocate a communicator's pool as late as its first operation, so
// every communicator that has not been used yet counts too.
uint64_t bytes_needed(const abi::Membership& membership) {
  struct Ranks {
    int on_host = 0;
    int in_process = 0;  // Threads that share a GPU can outnumber the GPUs.
  };
  const int n_gpus = count_gpus_of_host();
  std::map<uint64_t, Ranks> unused{
      {membership.comm_id, {ranks_on_host(membership.n_ranks, membership.n_nodes, n_gpus), 1}}};
  contexts::for_each_recent([&](const Context& other) {
    if (other.n_ranks > 1 && other.n_ops == 0) {
      Ranks& ranks = unused[other.comm_id];
      ranks = {ranks_on_host(other.n_ranks, other.n_nodes, n_gpus), ranks.in_process + 1};
    }
  });
  uint64_t needed = 0;
  for (const auto& [comm_id, ranks] : unused) {
    needed += kBytesPerRank * static_cast<uint64_t>(std::max(ranks.on_host, ranks.in_process));
  }
  return std::max(kMinBytes, needed);
}

}  // namespace

std::string shared_memory_shortage(const abi::Membership& membership) {
  const uint64_t needed = bytes_needed(membership);
  struct statvfs shm{};
  // A tmpfs with no limit has no blocks.
  if (statvfs("/dev/shm", &shm) != 0 || shm.f_blocks == 0 || shm.f_bavail * shm.f_frsize >= needed) {
    return {};
  }
  return "/dev/shm has " + std::to_string(shm.f_bavail * shm.f_frsize / kMiB) +
         " MiB free, and this NCCL may crash with less than " + std::to_string(needed / kMiB) +
         " MiB. Enlarge it (docker run --ipc=host)";
}

}  // namespace ncclprof::plugin
