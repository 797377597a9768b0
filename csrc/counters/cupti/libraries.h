// Loads the CUDA driver and CUPTI on first use, so that a missing library gives a message and not a link error.
#pragma once

#include <cuda.h>
#include <cupti_result.h>

// Finds a function of CUPTI or the driver by name. Each is looked up once, since a lookup takes the loader's lock.
#define NCCL_PROF_FUNCTION(find, name, text)                          \
  ([] {                                                               \
    static void* const found = ncclprof::counters::cupti::find(text); \
    return reinterpret_cast<decltype(&(name))>(found);                \
  }())
#define NCCL_PROF_CUPTI(name) NCCL_PROF_FUNCTION(in_cupti, name, #name)
#define NCCL_PROF_CUDA(name) NCCL_PROF_FUNCTION(in_driver, name, #name)
// Calls a CUPTI function with its struct of parameters, and throws Failure unless it succeeds.
#define NCCL_PROF_CALL(name, parameters) ncclprof::counters::cupti::check(NCCL_PROF_CUPTI(name)(&(parameters)), #name)
// Declares a struct of parameters, and sets the size that tells CUPTI its version.
#define NCCL_PROF_PARAMETERS(type, name) \
  type name{};                           \
  (name).structSize = type##_STRUCT_SIZE

namespace ncclprof::counters::cupti {

// These two return the address of a function. They throw Failure if the library or the function is missing.
void* in_cupti(const char* name);
void* in_driver(const char* name);
// These two throw a Failure that explains the result, unless it is a success.
void check(CUptiResult result, const char* function);
void check(CUresult result, const char* function);
// Initialises the driver and CUPTI's profiler, but makes no context.
void initialise();

// While this object lives, this thread's calls cannot invalidate a graph that another thread is capturing.
class RelaxedCaptureMode {
 public:
  RelaxedCaptureMode() { exchange(); }
  ~RelaxedCaptureMode() { exchange(); }
  RelaxedCaptureMode(const RelaxedCaptureMode&) = delete;
  RelaxedCaptureMode& operator=(const RelaxedCaptureMode&) = delete;

 private:
  void exchange() { exchange_(&mode_); }

  decltype(&cuThreadExchangeStreamCaptureMode) exchange_ = NCCL_PROF_CUDA(cuThreadExchangeStreamCaptureMode);
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

}  // namespace ncclprof::counters::cupti
