// What happens on NCCL's threads for the events that NCCL_PROF_EVENTS adds.
#pragma once

#include <cstdint>

#include "abi/vocabulary.h"
#include "plugin/handle.h"

namespace ncclprof::plugin {

constexpr uint64_t kNoValue = UINT64_MAX;

Handle begin_transfer(Handle owner, const abi::Event& event);
Handle begin_step(const abi::Event& event);
Handle begin_net_request(const abi::Event& event);
Handle begin_phase(const abi::Event& event);
Handle begin_launch(Handle owner, const abi::Event& event);

// `value` is the state's argument, or kNoValue.
void mark_detail(Handle handle, int state, uint64_t value);
void end_detail(Handle handle);

}  // namespace ncclprof::plugin
