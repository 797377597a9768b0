// The handles that the plugin gives NCCL for its contexts and events.
//
// NCCL treats a handle as an opaque pointer, but ours is a packed 64-bit number. Nothing is allocated or freed for
// it, so a stale, late or foreign handle is harmless. A child event copies what it needs from its parent's handle.
#pragma once

#include <cstdint>

#include "format/events.h"

namespace ncclprof::plugin {

// The kind of event that a handle stands for. It is in the top four bits, which are zero in any user-space pointer,
// so a real pointer reads as kNone. The comments say what the handle's `number` and `aux` hold.
enum class Kind : uint8_t {
  kNone,
  kContext,       // A communicator's rank, as init returns it.
  kIgnored,       // An event that is not recorded.
  kCall,          // An API call. aux: the caller's data type
  kCapturedCall,  // An API call that was captured into a CUDA graph. aux: the caller's data type
  kOp,            // An operation that NCCL has enqueued: a Coll, P2p or CeColl event.
  kChannel,       // A KernelCh event. number: the operation; aux: the channel
  kChannelEnd,    // Only in records: the end of a kChannel.
  kAnchor,        // Only in records: the host's time for the channel record before it.
  // The order matters. A stop is ignored for the kinds above, except for a channel's stop at ABI v3.
  kKernel,      // A Group event. number: the kernel's first operation; aux: 1 if plugin/safeguards.h counts it
  kTransfer,    // A ProxyOp event.
  kStep,        // A ProxyStep event. number: the transfer; aux: the step
  kNetRequest,  // A NetPlugin event.
  kPhase,
  kLaunch,
  kProxyCtrl,
};

// Whether an event is recorded, and if not, why. Children inherit it, so that they are counted under the same reason.
// kSampled means that sampling left it out, and kDropped that its record was lost, as when the buffer is full.
enum class Disposition : uint8_t { kRecorded, kSampled, kTooSmall, kDropped, kPaused };

using format::kMaxContexts;

// From the highest bit down: kind (4 bits), disposition (3), aux (8), context (17), number (32).
//
// `context` is an index into contexts::all. `aux` is a spare byte. Unless Kind says otherwise, `number` is a serial
// number of the event.
class Handle {
 public:
  Handle() = default;
  constexpr Handle(Kind kind, uint32_t context, uint32_t number = 0, uint8_t aux = 0)
      : bits_(at(static_cast<uint64_t>(kind), kKindShift) | at(aux, kAuxShift) | at(context, kContextShift) | number) {}
  explicit Handle(const void* opaque) : bits_(reinterpret_cast<uint64_t>(opaque)) {}

  // NOLINTNEXTLINE(performance-no-int-to-ptr): NCCL only stores it.
  [[nodiscard]] void* opaque() const { return reinterpret_cast<void*>(bits_); }
  [[nodiscard]] Kind kind() const { return static_cast<Kind>(bits_ >> kKindShift); }
  [[nodiscard]] Disposition disposition() const { return static_cast<Disposition>((bits_ >> kDispositionShift) & 7U); }
  [[nodiscard]] uint8_t aux() const { return static_cast<uint8_t>(bits_ >> kAuxShift); }
  [[nodiscard]] uint32_t context() const { return (bits_ >> kContextShift) & (kMaxContexts - 1); }
  [[nodiscard]] uint32_t number() const { return static_cast<uint32_t>(bits_); }

  [[nodiscard]] Handle with(Kind kind) const { return replace(15, kKindShift, static_cast<uint64_t>(kind)); }
  [[nodiscard]] Handle with(Disposition disposition) const {
    return replace(7, kDispositionShift, static_cast<uint64_t>(disposition));
  }
  [[nodiscard]] Handle with_aux(uint8_t aux) const { return replace(255, kAuxShift, aux); }

  // Returns the kind, the disposition and the context as one number.
  [[nodiscard]] uint32_t fast_path_key() const { return static_cast<uint32_t>(with_aux(0).bits_ >> kContextShift); }

 private:
  static constexpr unsigned kContextShift = 32;
  static constexpr unsigned kAuxShift = 49;
  static constexpr unsigned kDispositionShift = 57;
  static constexpr unsigned kKindShift = 60;

  static constexpr uint64_t at(uint64_t value, unsigned shift) { return value << shift; }
  [[nodiscard]] Handle replace(uint64_t mask, unsigned shift, uint64_t value) const {
    Handle result = *this;
    result.bits_ = (bits_ & ~(mask << shift)) | (value << shift);
    return result;
  }

  uint64_t bits_;
};

// Restores a full count from its low 32 bits, by choosing the value closest to `nearby`. A handle has room for only
// 32 bits, and a week-long job may count further.
inline int64_t unwrap(uint32_t number, int64_t nearby) {
  return nearby + static_cast<int32_t>(number - static_cast<uint32_t>(nearby));
}

}  // namespace ncclprof::plugin
