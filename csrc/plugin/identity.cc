#include "plugin/identity.h"

#include <dlfcn.h>
#include <unistd.h>

#include <array>
#include <charconv>
#include <initializer_list>

#include "plugin/system.h"

namespace ncclprof::plugin {
namespace {

// A library that the process has already loaded. If it has not, every `call` returns false.
class LoadedLibrary {
 public:
  explicit LoadedLibrary(const char* name) : handle_(dlopen(name, RTLD_LAZY | RTLD_NOLOAD)) {}
  ~LoadedLibrary() {
    if (handle_ != nullptr) {
      dlclose(handle_);
    }
  }
  LoadedLibrary(const LoadedLibrary&) = delete;
  LoadedLibrary& operator=(const LoadedLibrary&) = delete;

  // Calls a function by name. Returns whether it exists and returned 0.
  template <class... Arguments>
  bool call(const char* function, Arguments... arguments) const {
    void* address = handle_ != nullptr ? dlsym(handle_, function) : nullptr;
    return address != nullptr && reinterpret_cast<int (*)(Arguments...)>(address)(arguments...) == 0;
  }

 private:
  void* handle_;
};

// Returns the number in an environment variable, or -1 if it holds none.
int64_t number_in(const char* variable) {
  const std::string text = environment(variable);
  int64_t value = -1;
  const char* end = text.data() + text.size();
  return std::from_chars(text.data(), end, value).ptr == end ? value : -1;
}

std::string first_set(std::initializer_list<const char*> variables) {
  for (const char* variable : variables) {
    // torchrun's run id is "none" unless it is given one.
    if (std::string value = environment(variable); !value.empty() && value != "none") {
      return value;
    }
  }
  return {};
}

void find_launcher(ProcessIdentity& process) {
  // Try the innermost launcher first: mpirun or srun often starts torchrun, and mpirun often runs in a Slurm job.
  constexpr std::array<std::pair<const char*, const char*>, 5> kRankAndSize = {{
      {"RANK", "WORLD_SIZE"},
      {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
      {"PMI_RANK", "PMI_SIZE"},
      {"SLURM_PROCID", "SLURM_NTASKS"},
      {"PMIX_RANK", "PMIX_SIZE"},
  }};
  for (const auto& [rank, size] : kRankAndSize) {
    if (number_in(rank) >= 0) {
      process.launcher_rank = number_in(rank);
      process.launcher_size = number_in(size);
      break;
    }
  }
  process.job_id = find_job_id();
  process.attempt = number_in("TORCHELASTIC_RESTART_COUNT");
  if (process.attempt < 0) {
    process.attempt = number_in("SLURM_RESTART_COUNT");
  }
}

int64_t find_nccl_version(const void* nccl_code) {
  Dl_info caller{};
  dladdr(nccl_code, &caller);
  // A null name is the program itself, for NCCL linked statically.
  for (const char* library : {caller.dli_fname, "libnccl.so.2", static_cast<const char*>(nullptr)}) {
    if (int version = 0; LoadedLibrary(library).call("ncclGetVersion", &version)) {
      return version;
    }
  }
  return -1;
}

// Names the host's clock. That clock restarts at each boot, and a time namespace may shift it.
std::string identify_clock() {
  const std::string boot = first_line_of("/proc/sys/kernel/random/boot_id");
  std::array<char, 64> time_namespace{};
  return readlink("/proc/self/ns/time", time_namespace.data(), time_namespace.size() - 1) > 0
             ? boot + time_namespace.data()
             : boot;
}

// Formats a UUID as nvidia-smi prints it.
std::string format_uuid(const std::array<unsigned char, 16>& uuid) {
  std::string text = "GPU";
  for (size_t i = 0; i < uuid.size(); ++i) {
    if (i == 0 || i == 4 || i == 6 || i == 8 || i == 10) {
      text += '-';
    }
    text += "0123456789abcdef"[uuid[i] / 16];
    text += "0123456789abcdef"[uuid[i] % 16];
  }
  return text;
}

}  // namespace

std::string find_job_id() {
  return first_set(
      {"SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "TORCHELASTIC_RUN_ID", "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"});
}

// This avoids getpwuid, which may wait for a directory server. Slurm's variable comes first, because a container
// often calls every user root.
std::string find_user_name() { return first_set({"SLURM_JOB_USER", "USER", "LOGNAME"}); }

std::string find_host_name() {
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  return host.data();
}

ProcessIdentity identify_process(const void* nccl_code) {
  ProcessIdentity process;
  process.host = find_host_name();
  process.clock_id = identify_clock();
  process.pid = getpid();
  process.nccl_version = find_nccl_version(nccl_code);
  find_launcher(process);
  return process;
}

GpuIdentity identify_gpu() {
  GpuIdentity gpu;
  const LoadedLibrary cuda("libcuda.so.1");
  int device = -1;
  if (!cuda.call("cuCtxGetDevice", &device)) {
    return gpu;
  }
  gpu.device = device;
  std::array<unsigned char, 16> uuid{};
  // Only the second version of this function tells the MIG instances of one GPU apart.
  if (cuda.call("cuDeviceGetUuid_v2", uuid.data(), device) || cuda.call("cuDeviceGetUuid", uuid.data(), device)) {
    gpu.uuid = format_uuid(uuid);
  }
  std::array<char, 128> text{};
  const int room = static_cast<int>(text.size()) - 1;
  if (cuda.call("cuDeviceGetPCIBusId", text.data(), room, device)) {
    gpu.bus = text.data();
  }
  if (cuda.call("cuDeviceGetName", text.data(), room, device)) {
    gpu.name = text.data();
  }
  return gpu;
}

}  // namespace ncclprof::plugin
