// Back-to-back AllReduce between two threads that share a GPU. It needs NCCL 2.30 or later.
//
//   allreduce_latency LIBNCCL BYTES...
//
// Prints a JSON object for each size: a call's GPU time and enqueue time, in microseconds.

#include <dlfcn.h>
#include <pthread.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

namespace {

constexpr int kRanks = 2;
constexpr int kCalls = 400;
constexpr int kRepeats = 7;
constexpr int kFloat32 = 7;
// Long enough for the host to queue every call first, so that the events time the GPU alone.
constexpr long long kHeadStartNs = 20'000'000;

struct UniqueId {
  char bytes[128];
};

void* nccl;
pthread_barrier_t barrier;

void check(int status, const char* what) {
  if (status != 0) {
    std::fprintf(stderr, "%s failed with status %d\n", what, status);
    std::_Exit(1);
  }
}

template <class... Arguments>
auto find(const char* name) {
  return reinterpret_cast<int (*)(Arguments...)>(dlsym(nccl, name));
}

__global__ void wait_ns(long long ns) {
  long long began, now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(began));
  do {
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  } while (now - began < ns);
}

double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

void run_rank(int rank, UniqueId id, const std::vector<size_t>& sizes) {
  const auto all_reduce = find<void*, void*, size_t, int, int, void*, cudaStream_t>("ncclAllReduce");
  const size_t largest = *std::max_element(sizes.begin(), sizes.end());
  void *send, *receive, *comm;
  cudaStream_t stream;
  cudaEvent_t began, ended;
  check(cudaMalloc(&send, largest) | cudaMalloc(&receive, largest), "cudaMalloc");
  check(cudaMemset(send, 0, largest), "cudaMemset");
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "cudaStreamCreate");
  check(cudaEventCreate(&began) | cudaEventCreate(&ended), "cudaEventCreate");
  wait_ns<<<1, 1>>>(0);
  check(cudaDeviceSynchronize(), "the first kernel");
  pthread_barrier_wait(&barrier);
  check(find<void**, int, UniqueId, int>("ncclCommInitRank")(&comm, kRanks, id, rank), "ncclCommInitRank");

  for (const size_t bytes : sizes) {
    const auto call = [&] { check(all_reduce(send, receive, bytes / 4, kFloat32, 0, comm, stream), "ncclAllReduce"); };
    std::vector<double> gpu_us, enqueue_us;
    for (int repeat = 0; repeat < kRepeats; ++repeat) {
      call();
      check(cudaStreamSynchronize(stream), "the warm-up");
      pthread_barrier_wait(&barrier);
      wait_ns<<<1, 1, 0, stream>>>(kHeadStartNs);
      call();  // Brings the ranks into step.
      cudaEventRecord(began, stream);
      const auto before = std::chrono::steady_clock::now();
      for (int i = 0; i < kCalls; ++i) {
        call();
      }
      const std::chrono::duration<double, std::micro> enqueueing = std::chrono::steady_clock::now() - before;
      cudaEventRecord(ended, stream);
      check(cudaStreamSynchronize(stream), "the timed calls");
      float ms = 0;
      cudaEventElapsedTime(&ms, began, ended);
      gpu_us.push_back(ms * 1000 / kCalls);
      enqueue_us.push_back(enqueueing.count() / kCalls);
    }
    if (rank == 0) {
      std::printf("{\"bytes\": %zu, \"gpu_us\": %f, \"enqueue_us\": %f}\n", bytes, median(gpu_us), median(enqueue_us));
    }
  }
  pthread_barrier_wait(&barrier);
  check(find<void*>("ncclCommDestroy")(comm), "ncclCommDestroy");
}

}  // namespace

int main(int argc, char** argv) {
  nccl = argc > 2 ? dlopen(argv[1], RTLD_NOW) : nullptr;
  check(nccl == nullptr, "loading NCCL");
  std::vector<size_t> sizes;
  for (int i = 2; i < argc; ++i) {
    sizes.push_back(std::strtoull(argv[i], nullptr, 10));
  }
  UniqueId id;
  check(find<UniqueId*>("ncclGetUniqueId")(&id), "ncclGetUniqueId");
  pthread_barrier_init(&barrier, nullptr, kRanks);
  std::thread other(run_rank, 1, id, sizes);
  run_rank(0, id, sizes);
  other.join();
}
