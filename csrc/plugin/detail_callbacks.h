// The callbacks for the optional events that NCCL_PROF_EVENTS adds. They run on NCCL's threads.
//
// These events are called details. A transfer is NCCL's ProxyOp: the network traffic of one channel with one peer.
// It is made of steps, and each step makes requests to the network. The other details are a kernel's phases, kernel
// launches, and the states of the proxy thread. Like the other callbacks, these only queue a record.
#pragma once

#include <cstdint>

#include "abi/vocabulary.h"
#include "plugin/handle.h"

namespace ncclprof::plugin {

constexpr uint64_t kNoValue = UINT64_MAX;

// Each of these starts an event and returns its handle. `owner` is the handle of the communicator's context.
Handle begin_transfer(Handle owner, const abi::Event& event);
Handle begin_step(const abi::Event& event);
Handle begin_net_request(const abi::Event& event);
Handle begin_phase(const abi::Event& event);
Handle begin_launch(Handle owner, const abi::Event& event);

// Records a change of state. `value` is the state's argument, or kNoValue.
void mark_detail(Handle handle, int state, uint64_t value);
// Records the stop of an event. It also takes the stop of a kernel's Group event, and passes that to the safeguards.
void end_detail(Handle handle);

}  // namespace ncclprof::plugin
