// The buffer that carries records from NCCL's callbacks to the writer thread.
//
// A callback may not lock, allocate or make a system call, so all memory is mapped in advance as one fixed pool of
// chunks. Each thread has its own queues, which are linked lists of those chunks. Memory therefore does not grow
// with the number of threads, and any one thread can use nearly all of it.
//
// A callback appends to its thread's RecordQueue. The writer reads that queue with a QueueReader, and returns each
// finished chunk to the ChunkPool.
#pragma once

#include <pthread.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "plugin/records.h"

namespace ncclprof::plugin {

// A fixed-size block of memory that holds records of one type.
struct Chunk {
  static constexpr size_t kBytes = 16384;
  static constexpr size_t kHeadBytes = 64;

  template <class Record>
  static constexpr size_t kCapacity = (kBytes - kHeadBytes) / sizeof(Record);

  template <class Record>
  Record* begin() {
    return reinterpret_cast<Record*>(records.data());
  }
  template <class Record>
  Record* end() {
    return begin<Record>() + kCapacity<Record>;
  }

  std::atomic<Chunk*> next;         // The next chunk of the same queue.
  std::atomic<uint32_t> next_free;  // In the pool: the next free chunk's index plus one, or 0 if there is none.
  // The header also keeps one chunk's end from having the same address as the next chunk's first record.
  alignas(kHeadBytes) std::array<std::byte, kBytes - kHeadBytes> records;
};

// A lock-free pool of free chunks. It is a stack, so that the few chunks in use stay in the cache.
class ChunkPool {
 public:
  explicit ChunkPool(size_t bytes);
  // Returns a free chunk, or null unless more than `reserve` chunks are free.
  Chunk* allocate(size_t reserve);
  void deallocate(Chunk* chunk);
  [[nodiscard]] size_t size() const { return size_; }

 private:
  size_t size_;
  Chunk* chunks_;
  // The low 32 bits are the top chunk's index plus one. The high bits count changes, to prevent the ABA problem.
  std::atomic<uint64_t> top_{0};
  std::atomic<int64_t> n_free_{0};
};

// A lock-free queue of records, with one producer and one consumer. This class is the producer's side.
template <class Record>
class RecordQueue {
 public:
  [[gnu::always_inline]] [[nodiscard]] bool has_room() const { return likely(claim() != limit_); }
  // Returns the place of the next record. The reader sees that record only after `commit`.
  [[gnu::always_inline]] [[nodiscard]] Record* claim() const { return next_.load(std::memory_order_relaxed); }
  [[gnu::always_inline]] void commit(Record* claimed) { next_.store(claimed + 1, std::memory_order_release); }

  // Makes the queue report that it has no room, or undoes that. The simulator uses this to simulate a full buffer.
  void set_closed(bool closed) { limit_ = closed || tail_ == nullptr ? claim() : tail_->end<Record>(); }

  // Links a new chunk to the end of the queue, and returns the place of its first record.
  Record* extend(Chunk* chunk) {
    chunk->next.store(nullptr, std::memory_order_relaxed);
    (tail_ != nullptr ? tail_->next : first_).store(chunk, std::memory_order_release);
    tail_ = chunk;
    limit_ = chunk->end<Record>();
    next_.store(chunk->begin<Record>(), std::memory_order_release);
    return chunk->begin<Record>();
  }

 private:
  template <class>
  friend class QueueReader;

  std::atomic<Record*> next_;
  Record* limit_;  // The end of the last chunk. The queue has no room when `next_` reaches it.
  Chunk* tail_;
  std::atomic<Chunk*> first_;
};

// The consumer's side of a RecordQueue.
template <class Record>
class QueueReader {
 public:
  // Returns how many committed records are waiting.
  size_t snapshot(const RecordQueue<Record>& queue) {
    const Record* stop = queue.next_.load(std::memory_order_acquire);
    if (stop == nullptr) {
      return 0;
    }
    if (chunk_ == nullptr) {
      enter(queue.first_.load(std::memory_order_acquire));
    }
    size_t count = 0;
    Chunk* chunk = chunk_;
    const Record* from = at_;
    while (stop < chunk->begin<Record>() || stop > chunk->end<Record>()) {
      count += static_cast<size_t>(chunk->end<Record>() - from);
      chunk = chunk->next.load(std::memory_order_acquire);
      from = chunk->begin<Record>();
    }
    return count + static_cast<size_t>(stop - from);
  }

  // Returns the next record, which is valid until the next call. Do not pop more records than `snapshot` counted.
  const Record& pop(ChunkPool& pool) {
    if (at_ == chunk_->end<Record>()) {
      Chunk* spent = chunk_;
      enter(spent->next.load(std::memory_order_acquire));
      pool.deallocate(spent);
    }
    return *at_++;
  }

  // Returns the queue's last chunk to the pool if all of it has been read. No thread may write to the queue
  // meanwhile.
  void reclaim(RecordQueue<Record>& queue, ChunkPool& pool) {
    if (chunk_ != nullptr && snapshot(queue) == 0 && chunk_ == queue.tail_) {
      pool.deallocate(std::exchange(chunk_, nullptr));
      queue.next_.store(nullptr, std::memory_order_relaxed);
      queue.limit_ = nullptr;
      queue.tail_ = nullptr;
    }
  }
  [[nodiscard]] bool holds_chunk() const { return chunk_ != nullptr; }

 private:
  void enter(Chunk* chunk) {
    chunk_ = chunk;
    at_ = chunk->begin<Record>();
  }

  Chunk* chunk_ = nullptr;
  const Record* at_ = nullptr;
};

// Says which channel events may take the fast path of plugin/callbacks.h, which skips the usual checks. They are those
// whose Handle::fast_path_key is this key, while the GPU's timer is below `until`.
struct FastPath {
  uint32_t fast_path_key;
  uint64_t until;
};

// The queues of one thread. After that thread exits, another may take them over and continue where it stopped.
struct alignas(128) Producer {
  // The owning thread's pointer, or 0 if this slot is free.
  std::atomic<uintptr_t> owner;
  FastPath starts;  // For the starts of channel events.
  FastPath ends;    // For their ends.
  RecordQueue<ChannelRecord> channels;
  RecordQueue<IssueRecord> issues;
  std::atomic<int> thread_id;
  RecordQueue<DetailRecord> details;
};

namespace producers {

// The table of all producers. Each entry is a "slot", and one thread at a time owns it. A thread that finds no free
// slot cannot record.
constexpr unsigned kBits = 10;
inline std::array<Producer, 1U << kBits> all;

// Returns the thread pointer, which is the key into `all`. Thread-local storage is not an option: in a library
// loaded by dlopen, it either allocates on first use or can make the load fail.
[[gnu::always_inline]] inline uintptr_t this_thread() {
  uintptr_t pointer = 0;
#ifdef __x86_64__
  asm("mov %%fs:0, %0" : "=r"(pointer));
#else
  asm("mrs %0, tpidr_el0" : "=r"(pointer));
#endif
  return pointer;
}

// Hashes a thread pointer to an index into `all`. The factor is 2^64 divided by the golden ratio (Fibonacci hashing).
[[gnu::always_inline]] inline size_t preferred_slot(uintptr_t thread) {
  return (thread * 0x9E3779B97F4A7C15ULL) >> (64 - kBits);
}

// Returns this thread's queues if they are in its preferred slot, and null otherwise. This is the fast lookup.
[[gnu::always_inline]] inline Producer* find_in_preferred_slot() {
  const uintptr_t thread = this_thread();
  Producer& preferred = all[preferred_slot(thread)];
  return likely(preferred.owner.load(std::memory_order_relaxed) == thread) ? &preferred : nullptr;
}

// Returns this thread's queues, and takes a free slot if it has none yet. Returns null if no slot is free.
Producer* find_or_adopt();
// Makes `holder` the owner of a free slot until `release`. Returns false if the slot already has an owner.
bool try_acquire(Producer& slot, uintptr_t holder);
void release(void* slot);
// Frees every slot. Call it before the first record, and again in the child of a fork.
void reset();

}  // namespace producers
}  // namespace ncclprof::plugin
