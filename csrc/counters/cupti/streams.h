// Opens the back end's two kinds of stream. CUPTI's PM (performance monitor) sampling gives metrics, and its PC
// (program counter) sampling gives the places where warps are.
#pragma once

#include <memory>

#include "counters/backend.h"

namespace ncclprof::counters::cupti {

std::unique_ptr<MetricStream> open_pm_sampling(int device, const abi::SamplerSettings& settings);
// `cycles` is the interval between samples, and must be a power of two.
std::unique_ptr<PcStream> open_pc_sampling(int device, uint64_t cycles);

}  // namespace ncclprof::counters::cupti
