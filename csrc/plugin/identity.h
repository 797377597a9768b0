// Who is being profiled. Found only in the environment and in libraries that are already loaded.
#pragma once

#include <cstdint>
#include <string>

namespace ncclprof::plugin {

// Empty text and negative numbers are unknown.
struct ProcessIdentity {
  std::string source;
  std::string host;
  std::string clock_id;  // The same for processes that read the same host clock.
  std::string run_id;
  std::string job_id;
  int64_t pid = -1;
  int64_t attempt = -1;
  int64_t launcher_rank = -1;
  int64_t launcher_size = -1;
  int64_t nccl_version = -1;
  int64_t unix_offset_ns = 0;  // Of a supplied clock.
};

struct GpuIdentity {
  int device = -1;
  std::string uuid;
  std::string bus;
  std::string name;
};

// `nccl_code` is an address inside the library that called init.
ProcessIdentity identify_process(const void* nccl_code);
// The calling thread's current GPU, which during init is the communicator's.
GpuIdentity identify_gpu();

}  // namespace ncclprof::plugin
