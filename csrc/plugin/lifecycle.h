// Everything that happens rarely: init, finalize, fork, exit, and a stand-in's requests.
#pragma once

#include "abi/stand_in.h"
#include "abi/vocabulary.h"
#include "plugin/handle.h"

namespace ncclprof::plugin {

// Always sets a context that is not null. If recording is impossible it asks for no events.
void open_context(int version, const abi::Membership& membership, const void* caller, void** context,
                  int* mask) noexcept;
void close_context(Handle handle) noexcept;
const abi::StandIn& stand_in();

}  // namespace ncclprof::plugin
