#include "counters/cupti/libraries.h"

#include <cupti_profiler_target.h>
#include <dlfcn.h>

#include <cstdlib>
#include <string>

#include "counters/backend.h"

namespace ncclprof::counters::cupti {
namespace {

void* open_cupti() {
  const char* given = std::getenv("NCCL_PROF_CUPTI");  // NOLINT(concurrency-mt-unsafe)
  if (given != nullptr && *given != '\0') {
    // NOLINTNEXTLINE(clang-analyzer-optin.taint.GenericTaint): the user chooses the library.
    if (void* library = dlopen(given, RTLD_NOW | RTLD_NODELETE); library != nullptr) {
      return library;
    }
    throw Failure(std::string("NCCL_PROF_CUPTI is ") + given + ", which cannot be loaded.");
  }
  // Two copies of CUPTI in one process would conflict, so prefer one that the job has already loaded.
  // CMakeLists.txt defines NCCL_PROF_CUPTI_WHEN_BUILT as the path of the CUPTI that the build found. It is just
  // "libcupti.so" if the build found none, or is a portable build.
  for (const int flags : {RTLD_NOLOAD, 0}) {
    for (const char* name : {"libcupti.so.13", "libcupti.so.12", NCCL_PROF_CUPTI_WHEN_BUILT}) {
      if (void* library = dlopen(name, RTLD_NOW | RTLD_NODELETE | flags); library != nullptr) {
        return library;
      }
    }
  }
  throw Failure(
      "CUPTI was not found. Install it (pip install nvidia-cuda-cupti), and name its libcupti.so.13 in "
      "NCCL_PROF_CUPTI.");
}

void* open_driver() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NODELETE);
  return library != nullptr ? library : throw Failure("there is no NVIDIA driver here: libcuda.so.1 was not found.");
}

void* find(void* library, const char* name, const char* advice) {
  void* function = dlsym(library, name);
  return function != nullptr ? function : throw Failure(std::string(name) + " is missing: " + advice);
}

}  // namespace

void* in_cupti(const char* name) {
  static void* library = open_cupti();
  return find(library, name, "this CUPTI is too old. It takes the one of CUDA 12.6 or later.");
}

void* in_driver(const char* name) {
  static void* library = open_driver();
  return find(library, name, "this NVIDIA driver is too old.");
}

void check(CUptiResult result, const char* function) {
  if (result == CUPTI_SUCCESS) {
    return;
  }
  const char* name = "an unknown error";
  NCCL_PROF_CUPTI(cuptiGetResultString)(result, &name);
  const std::string detail = std::string(" (") + function + ": " + name + ")";
  switch (result) {
    case CUPTI_ERROR_INSUFFICIENT_PRIVILEGES:
    case CUPTI_ERROR_VIRTUALIZED_DEVICE_INSUFFICIENT_PRIVILEGES:
      throw Failure(
          "this user may not read the GPU's counters. Run as root or with CAP_SYS_ADMIN, or load the driver with "
          "NVreg_RestrictProfilingToAdminUsers=0." +
          detail);
    case CUPTI_ERROR_HARDWARE_BUSY:
    case CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED:
    case CUPTI_ERROR_OLD_PROFILER_API_INITIALIZED:
      throw Failure(
          "another profiler has the GPU's counters. Stop it: Nsight, another job's, or DCGM (dcgmi profile --pause)." +
          detail);
    default:
      throw Failure("CUPTI refused. The GPU, its driver or its virtual machine may not allow this." + detail);
  }
}

void check(CUresult result, const char* function) {
  if (result != CUDA_SUCCESS) {
    const char* name = "an unknown error";
    NCCL_PROF_CUDA(cuGetErrorName)(result, &name);
    throw Failure(std::string("the GPU cannot be used. (") + function + ": " + name + ")");
  }
}

void initialise() {
  [[maybe_unused]] static const bool once = [] {
    NCCL_PROF_PARAMETERS(CUpti_Profiler_Initialize_Params, parameters);
    // This lookup throws if CUPTI is missing, before the driver is initialised. Its result is not needed.
    in_cupti("cuptiProfilerInitialize");
    check(NCCL_PROF_CUDA(cuInit)(0), "cuInit");
    NCCL_PROF_CALL(cuptiProfilerInitialize, parameters);
    return true;
  }();
}

}  // namespace ncclprof::counters::cupti
