// A malloc that makes a plugin's memory errors crash at once. It is preloaded while a plugin is being checked.
//
// Each block that the plugin's own code allocates gets separate pages. Once its size is rounded up to 16 bytes, it ends
// just before an inaccessible page. Its pages become inaccessible when it is freed, and are never reused. All other
// allocations go to glibc, and so do the plugin's if they exceed the limits below.

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <new>

// NOLINTBEGIN(readability-identifier-naming,bugprone-reserved-identifier): glibc's names.
extern "C" {
void* __libc_malloc(size_t);
void* __libc_calloc(size_t, size_t);
void* __libc_realloc(void*, size_t);
void __libc_free(void*);
}
// NOLINTEND(readability-identifier-naming,bugprone-reserved-identifier)

namespace {

// The arena is the range of addresses that is reserved for guarded blocks.
constexpr size_t kArenaBytes = size_t{1} << 31U;
constexpr size_t kMaxBlockBytes = size_t{1} << 20U;
// Each live block splits a mapping in three, and Linux allows a process 65,530 mappings.
constexpr int kMaxLiveBlocks = 20'000;
constexpr size_t kAlignment = 16;

std::atomic<char*> arena;
std::atomic<size_t> used;  // The bytes of the arena that have been handed out.
std::atomic<int> n_live;
// The addresses of the plugin's code.
std::atomic<uintptr_t> code_begin;
std::atomic<uintptr_t> code_end;

size_t rounded_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }
size_t page_bytes() { return static_cast<size_t>(getpagesize()); }
// Returns the size of the whole pages that hold a block and its header.
size_t span_of(size_t bytes) { return rounded_up(rounded_up(bytes, kAlignment) + kAlignment, page_bytes()); }
// Returns the block's size, which is stored in a header just before it.
size_t& size_of(void* block) { return *reinterpret_cast<size_t*>(static_cast<char*>(block) - kAlignment); }

bool is_guarded(const void* block) {
  const auto first = reinterpret_cast<uintptr_t>(arena.load());
  return first != 0 && reinterpret_cast<uintptr_t>(block) - first < kArenaBytes;
}

// Returns a zeroed, guarded block, or null if this allocation should go to glibc.
void* allocate_guarded(size_t bytes, const void* caller) {
  const auto at = reinterpret_cast<uintptr_t>(caller);
  if (at < code_begin || at >= code_end || bytes == 0 || bytes > kMaxBlockBytes || n_live >= kMaxLiveBlocks) {
    return nullptr;
  }
  const size_t span = span_of(bytes);
  const size_t offset = used.fetch_add(span + page_bytes());
  if (offset + span > kArenaBytes || mprotect(arena + offset, span, PROT_READ | PROT_WRITE) != 0) {
    return nullptr;
  }
  ++n_live;
  void* block = arena + offset + span - rounded_up(bytes, kAlignment);
  size_of(block) = bytes;
  return block;
}

void* allocate(size_t bytes, const void* caller) {
  void* block = allocate_guarded(bytes, caller);
  return block != nullptr ? block : __libc_malloc(bytes);
}

void* allocate_or_throw(size_t bytes, const void* caller) {
  void* block = allocate(bytes, caller);
  return block != nullptr ? block : throw std::bad_alloc();
}

}  // namespace

// NOLINTBEGIN(misc-use-internal-linkage,misc-new-delete-overloads,readability-inconsistent-declaration-parameter-name)
#pragma GCC visibility push(default)
extern "C" {

// Guards what the code in this range allocates from now on.
void guard_heap_of(uintptr_t begin, uintptr_t end) {
  if (arena == nullptr) {
    void* reserved = mmap(nullptr, kArenaBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    arena = reserved != MAP_FAILED ? static_cast<char*>(reserved) : nullptr;
  }
  code_begin = begin;
  code_end = arena != nullptr ? end : 0;
}

void* malloc(size_t bytes) noexcept { return allocate(bytes, __builtin_return_address(0)); }

void* calloc(size_t count, size_t each) noexcept {
  size_t bytes = 0;
  void* block =
      __builtin_mul_overflow(count, each, &bytes) ? nullptr : allocate_guarded(bytes, __builtin_return_address(0));
  return block != nullptr ? block : __libc_calloc(count, each);
}

void free(void* block) noexcept {
  if (!is_guarded(block)) {
    __libc_free(block);
    return;
  }
  const size_t span = span_of(size_of(block));
  char* first = static_cast<char*>(block) + rounded_up(size_of(block), kAlignment) - span;
  madvise(first, span, MADV_DONTNEED);
  mprotect(first, span, PROT_NONE);
  --n_live;
}

void* realloc(void* block, size_t bytes) noexcept {
  if (block == nullptr) {
    return allocate(bytes, __builtin_return_address(0));
  }
  if (!is_guarded(block)) {
    return __libc_realloc(block, bytes);
  }
  void* moved = allocate(bytes, __builtin_return_address(0));
  if (moved != nullptr) {
    std::memcpy(moved, block, std::min(bytes, size_of(block)));
    free(block);
  }
  return moved;
}
}

// The usual operator delete calls `free`.
void* operator new(size_t bytes) { return allocate_or_throw(bytes, __builtin_return_address(0)); }
void* operator new[](size_t bytes) { return allocate_or_throw(bytes, __builtin_return_address(0)); }
#pragma GCC visibility pop
// NOLINTEND(misc-use-internal-linkage,misc-new-delete-overloads,readability-inconsistent-declaration-parameter-name)
