#include "plugin/labels.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <mutex>
#include <new>
#include <string_view>

#include "include/nccl_prof.h"

namespace ncclprof::plugin::labels {
namespace {

constexpr size_t kMaxNameBytes = 63;
constexpr size_t kMaxDepth = 16;
// The regions are in a hash table with linear probing. Half of it stays empty, so that a search is short.
constexpr uint32_t kSlots = 1U << 14U;
constexpr uint32_t kMaxRegions = kSlots / 2;
// The number that stands for every region that did not fit in the table.
constexpr uint32_t kTooMany = kSlots + 1;

// A name within a parent region. Its number is its slot plus one, and it never changes once it is initialized.
struct Region {
  std::atomic<bool> is_initialized;
  uint8_t n_bytes;
  uint16_t parent;
  std::array<char, kMaxNameBytes> bytes;

  [[nodiscard]] std::string_view name() const { return {bytes.data(), n_bytes}; }
};

// A region that has begun and not ended. The program ends it by its ticket.
struct OpenRegion {
  uint64_t ticket;
  uint32_t region;
};

std::array<Region, kSlots> regions;
std::mutex lock;
uint32_t n_regions = 0;
uint64_t n_tickets = 0;
std::array<OpenRegion, kMaxDepth> open;
size_t depth = 0;

// Returns the number of the region with this name and parent. The caller holds the lock.
uint32_t find_or_create(uint32_t parent, std::string_view name) {
  if (parent == kTooMany) {
    return kTooMany;
  }
  for (size_t slot = std::hash<std::string_view>()(name) + (size_t{parent} * 40503);; ++slot) {
    Region& region = regions[slot % kSlots];
    if (!region.is_initialized.load(std::memory_order_relaxed)) {
      if (n_regions == kMaxRegions) {
        return kTooMany;
      }
      ++n_regions;
      region.parent = static_cast<uint16_t>(parent);
      region.n_bytes = static_cast<uint8_t>(name.copy(region.bytes.data(), kMaxNameBytes));
      region.is_initialized.store(true, std::memory_order_release);
    }
    if (region.parent == parent && region.name() == name) {
      return static_cast<uint32_t>(slot % kSlots) + 1;
    }
  }
}

// Replaces the label word with `change(word)`, atomically.
template <class Change>
void update(Change change) {
  uint64_t bits = word.load(std::memory_order_relaxed);
  while (!word.compare_exchange_weak(bits, change(bits), std::memory_order_release, std::memory_order_relaxed)) {
  }
}

// Returns the region that encloses one at this level of nesting, or 0 at the top level.
uint32_t parent_at_level(size_t level) { return level == 0 ? 0 : open[level - 1].region; }

// Stores the innermost open region in the label word.
void publish_region() {
  const uint64_t region = uint64_t{parent_at_level(depth)} << Label::kRegionShift;
  update([&](uint64_t bits) { return (bits & ~Label::kRegionMask) | region; });
}

// Sets the step, or goes on to the next step if `number` is negative.
void step(int64_t number) {
  constexpr uint64_t kOne = uint64_t{1} << Label::kStepShift;
  update([&](uint64_t bits) {
    return number < 0 ? bits + kOne : (bits % kOne) + (kOne * static_cast<uint64_t>(number)) + kOne;
  });
}

// Begins a region, and returns its ticket. Returns 0 if the name is empty or regions are nested too deeply.
uint64_t region_begin(const char* name) {
  size_t n_bytes = name != nullptr ? strnlen(name, kMaxNameBytes) : 0;
  while (n_bytes > 0 && (static_cast<unsigned char>(name[n_bytes]) & 0xC0U) == 0x80U) {
    --n_bytes;  // Do not cut a long name in the middle of a UTF-8 character.
  }
  const std::scoped_lock hold(lock);
  if (n_bytes == 0 || depth == kMaxDepth) {
    return 0;
  }
  open[depth] = {++n_tickets, find_or_create(parent_at_level(depth), {name, n_bytes})};
  ++depth;
  publish_region();
  return n_tickets;
}

// Ends a region. Regions of different threads need not end in order, so those that began later move up a level.
void region_end(uint64_t ticket) {
  const std::scoped_lock hold(lock);
  size_t level = 0;
  while (level < depth && open[level].ticket != ticket) {
    ++level;
  }
  if (level == depth) {
    return;
  }
  for (--depth; level < depth; ++level) {
    open[level] = open[level + 1];
    if (open[level].region != kTooMany) {
      open[level].region = find_or_create(parent_at_level(level), regions[open[level].region - 1].name());
    }
  }
  publish_region();
}

void pause(int paused) { set_paused(Label::kPausedInside, paused != 0); }

}  // namespace

std::string path_of(uint32_t region) {
  if (region == kTooMany) {
    return "(too many regions)";
  }
  std::string path;
  // A callback copies the word with no memory ordering, so this acquiring load is what makes the name visible.
  while (region != 0 && regions[region - 1].is_initialized.load(std::memory_order_acquire)) {
    path.insert(0, path.empty() ? "" : "/").insert(0, regions[region - 1].name());
    region = regions[region - 1].parent;
  }
  return path;
}

void set_paused(uint64_t by, bool paused) {
  update([&](uint64_t bits) { return paused ? bits | by : bits & ~by; });
}

void after_fork_in_child() { new (&lock) std::mutex; }

}  // namespace ncclprof::plugin::labels

// NOLINTNEXTLINE(readability-identifier-naming,misc-use-internal-linkage): nccl_prof.h looks it up.
extern "C" [[gnu::visibility("default")]] const nccl_prof_labels_v1 ncclProfLabels_v1 = {
    ncclprof::plugin::labels::step, ncclprof::plugin::labels::region_begin, ncclprof::plugin::labels::region_end,
    ncclprof::plugin::labels::pause};
