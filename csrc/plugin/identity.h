// Identifies the process and the GPU that are being profiled.
//
// It reads only the environment, /proc and libraries that are already loaded, so it never loads or starts CUDA.
#pragma once

#include <cstdint>
#include <string>

namespace ncclprof::plugin {

// Empty text and negative numbers mean that the value is unknown.
struct ProcessIdentity {
  std::string source;  // Empty for real NCCL. Otherwise it names what took NCCL's place, such as "replay".
  std::string host;
  std::string clock_id;  // The same for processes that read the same host clock.
  std::string run_id;    // NCCL_PROF_RUN
  std::string job_id;    // The id that the batch system or the launcher gave the job.
  int64_t pid = -1;
  int64_t attempt = -1;        // How many times the job has been restarted.
  int64_t launcher_rank = -1;  // The rank that a launcher such as torchrun or mpirun gave the process.
  int64_t launcher_size = -1;
  int64_t nccl_version = -1;
  int64_t unix_offset_ns = 0;  // Unix time minus the clock that a simulation or a replay supplies.
};

struct GpuIdentity {
  int device = -1;
  std::string uuid;
  std::string bus;
  std::string name;
};

// These three return empty text if the value is unknown.
std::string find_job_id();
std::string find_user_name();
std::string find_host_name();

// `nccl_code` is an address inside the library that called init.
ProcessIdentity identify_process(const void* nccl_code);
// Identifies the calling thread's current GPU, which during init is the communicator's.
GpuIdentity identify_gpu();

}  // namespace ncclprof::plugin
