#include "plugin/network_switch.h"

#include "abi/vocabulary.h"
#include "plugin/safeguards.h"
#include "plugin/settings.h"

namespace ncclprof::plugin::network_switch {
namespace {

bool is_on() { return n_changes % 2 == 1; }

}  // namespace

void set(bool wanted) {
  if (wanted != is_on()) {
    ++n_changes;
  }
}

uint32_t added_events(Context& context) {
  const uint32_t events = is_on() ? kNetworkEvents & abi::types_of(context.abi) : 0;
  context.switched_events |= events;
  return events;
}

void apply(Context& context) {
  // Another thread may apply a later change meanwhile. This then goes round again, so as not to undo that.
  for (uint32_t seen = n_changes; context.n_switch_changes.exchange(seen) != seen; seen = n_changes) {
    if (context.nccl_mask != nullptr) {
      const uint32_t wanted = (safeguards::events_of(context) | added_events(context)) & kNetworkEvents;
      __atomic_fetch_or(context.nccl_mask, static_cast<int>(wanted), __ATOMIC_SEQ_CST);
      __atomic_fetch_and(context.nccl_mask, static_cast<int>(wanted | ~kNetworkEvents), __ATOMIC_SEQ_CST);
    }
  }
}

}  // namespace ncclprof::plugin::network_switch
