// The few CUDA functions that NVIDIA's plugins call at init, so that they run with no GPU.
// One library serves as both libcudart and libcuda.

#include <cstring>

// NOLINTBEGIN(readability-identifier-naming,misc-use-internal-linkage): CUDA's names.
extern "C" {

int cudaGetDevice(int* device) {
  *device = 0;
  return 0;
}

const char* cudaGetErrorString(int /*error*/) { return "no GPU"; }

int cuGetErrorString(int error, const char** text) {
  *text = cudaGetErrorString(error);
  return 0;
}

int cuDeviceGet(int* device, int ordinal) {
  *device = ordinal;
  return 0;
}

int cuDeviceGetUuid(void* uuid, int /*device*/) {
  std::memset(uuid, 1, 16);
  return 0;
}
}
// NOLINTEND(readability-identifier-naming,misc-use-internal-linkage)
