#include "plugin/buffer.h"

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <new>
#include <system_error>

#include "plugin/system.h"

namespace ncclprof::plugin {
namespace {

constexpr uint64_t kOneChange = uint64_t{1} << 32U;

// Returns the next value of `top_`: the new top chunk, and a change count that is one higher.
uint64_t with_new_top(uint64_t top, uint32_t new_top) { return ((top & ~(kOneChange - 1)) + kOneChange) | new_top; }

}  // namespace

ChunkPool::ChunkPool(size_t bytes) : size_(bytes / sizeof(Chunk)), chunks_(static_cast<Chunk*>(map_zeroed(bytes))) {
  // Otherwise each fork of a data loader would make the callbacks fault on every page again.
  madvise(chunks_, bytes, MADV_DONTFORK);
  // Callbacks walk through the pool, and huge pages save them TLB misses.
  madvise(chunks_, bytes, MADV_HUGEPAGE);
  for (size_t i = size_; i-- > 0;) {
    deallocate(new (&chunks_[i]) Chunk{});  // Touches the pages now, so that no callback does.
  }
}

Chunk* ChunkPool::allocate(size_t reserve) {
  uint64_t top = top_.load(std::memory_order_acquire);
  while (static_cast<uint32_t>(top) != 0 && n_free_.load(std::memory_order_relaxed) > static_cast<int64_t>(reserve)) {
    Chunk* chunk = &chunks_[static_cast<uint32_t>(top) - 1];
    if (top_.compare_exchange_weak(top, with_new_top(top, chunk->next_free.load(std::memory_order_relaxed)),
                                   std::memory_order_acquire)) {
      n_free_.fetch_sub(1, std::memory_order_relaxed);
      return chunk;
    }
  }
  return nullptr;
}

void ChunkPool::deallocate(Chunk* chunk) {
  n_free_.fetch_add(1, std::memory_order_relaxed);
  uint64_t top = top_.load(std::memory_order_relaxed);
  do {
    chunk->next_free.store(static_cast<uint32_t>(top), std::memory_order_relaxed);
  } while (!top_.compare_exchange_weak(top, with_new_top(top, static_cast<uint32_t>(chunk - chunks_) + 1),
                                       std::memory_order_release, std::memory_order_relaxed));
}

namespace producers {
namespace {

// Holds each thread's slot. Its destructor, `release`, frees the slot when the thread exits.
pthread_key_t slot_key;

std::atomic<size_t> n_owned;

}  // namespace

bool try_acquire(Producer& slot, uintptr_t holder) {
  uintptr_t vacant = 0;
  const bool held = slot.owner.load(std::memory_order_relaxed) == 0 &&
                    slot.owner.compare_exchange_strong(vacant, holder, std::memory_order_acquire);
  if (held) {
    n_owned.fetch_add(1, std::memory_order_relaxed);
  }
  return held;
}

void release(void* slot) {
  n_owned.fetch_sub(1, std::memory_order_relaxed);
  static_cast<Producer*>(slot)->owner.store(0, std::memory_order_release);
}

Producer* find_or_adopt() {
  if (void* known = pthread_getspecific(slot_key); known != nullptr) {
    return static_cast<Producer*>(known);
  }
  const uintptr_t thread = this_thread();
  for (size_t i = 0; i < all.size() && n_owned.load(std::memory_order_relaxed) < all.size(); ++i) {
    Producer& slot = all[(preferred_slot(thread) + i) % all.size()];
    if (try_acquire(slot, thread)) {
      slot.thread_id.store(static_cast<int>(syscall(SYS_gettid)), std::memory_order_relaxed);
      pthread_setspecific(slot_key, &slot);
      return &slot;
    }
  }
  return nullptr;
}

void reset() {
  n_owned = 0;
  for (Producer& slot : all) {
    new (&slot) Producer{};
  }
  // Make a new key, so that the thread which forked forgets its slot.
  static bool has_key = false;
  if (has_key) {
    pthread_key_delete(slot_key);
  }
  const int error = pthread_key_create(&slot_key, release);
  has_key = error == 0;
  if (!has_key) {
    throw std::system_error(error, std::generic_category());
  }
}

}  // namespace producers
}  // namespace ncclprof::plugin
