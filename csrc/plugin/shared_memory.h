// Checks that /dev/shm has room for what NCCL 2.26 to 2.30 put there when a plugin asks for kernel channels (KernelCh
// events).
#pragma once

#include <string>

#include "abi/vocabulary.h"

namespace ncclprof::plugin {

// Says what is lacking for a new communicator, and how to get it. Returns empty text if there is room.
std::string shared_memory_shortage(const abi::Membership& membership);

}  // namespace ncclprof::plugin
