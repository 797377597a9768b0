#include "plugin/names.h"

#include <link.h>

#include <algorithm>
#include <cstring>

namespace ncclprof::plugin::names {
namespace {

constexpr size_t kMaxNames = 256;
constexpr size_t kMaxLength = 63;

struct Entry {
  std::atomic<bool> ready;
  std::array<char, kMaxLength + 1> text;
};

struct Range {
  std::atomic<uintptr_t> begin;
  std::atomic<uintptr_t> end;
};

std::array<Entry, kMaxNames> entries;
std::atomic<size_t> n_entries;
// The last Name seen at each address that is not a constant. It is checked against the text before use.
std::array<std::atomic<Name>, 1024> guesses;
std::array<Range, 8> constant_ranges;
const void* trusted_code;

bool entry_matches(size_t name, const char* text) {
  const Entry& entry = entries[name];
  return entry.ready.load(std::memory_order_acquire) && std::strncmp(entry.text.data(), text, kMaxLength) == 0;
}

// Finds a string in the table, or adds it. If two threads add the same text at once it gets two numbers, which is
// harmless.
Name intern(const char* text) {
  const size_t known = std::min(n_entries.load(std::memory_order_relaxed), kMaxNames);
  for (size_t name = 1; name < known; ++name) {
    if (entry_matches(name, text)) {
      return static_cast<Name>(name);
    }
  }
  const size_t name = n_entries.fetch_add(1, std::memory_order_relaxed);
  if (name >= kMaxNames) {
    return kNone;
  }
  std::memcpy(entries[name].text.data(), text, strnlen(text, kMaxLength));
  entries[name].ready.store(true, std::memory_order_release);
  return static_cast<Name>(name);
}

bool is_constant(uintptr_t address) {
  return std::any_of(constant_ranges.begin(), constant_ranges.end(), [&](const Range& range) {
    return address >= range.begin.load(std::memory_order_relaxed) &&
           address < range.end.load(std::memory_order_relaxed);
  });
}

// A callback for dl_iterate_phdr. It notes the read-only segments of the library that holds `trusted_code`.
int collect_ranges(dl_phdr_info* library, size_t /*size*/, void* found) {
  const auto code = reinterpret_cast<uintptr_t>(trusted_code);
  const ElfW(Phdr)* first = library->dlpi_phdr;
  const ElfW(Phdr)* last = first + library->dlpi_phnum;
  if (std::none_of(first, last, [&](const auto& segment) {
        return segment.p_type == PT_LOAD && code - (library->dlpi_addr + segment.p_vaddr) < segment.p_memsz;
      })) {
    return 0;
  }
  size_t& count = *static_cast<size_t*>(found);
  for (const auto* segment = first; segment != last && count < constant_ranges.size(); ++segment) {
    if (segment->p_type == PT_LOAD && (segment->p_flags & static_cast<unsigned>(PF_W)) == 0) {
      constant_ranges[count].begin = library->dlpi_addr + segment->p_vaddr;
      constant_ranges[count++].end = library->dlpi_addr + segment->p_vaddr + segment->p_memsz;
    }
  }
  return 1;
}

}  // namespace

Name find_by_content(const char* text) {
  if (text == nullptr) {
    return kNone;
  }
  const auto address = reinterpret_cast<uintptr_t>(text);
  std::atomic<Name>& guess = guesses[(address ^ (address >> 10U)) % guesses.size()];
  Name name = guess.load(std::memory_order_relaxed);
  if (!entry_matches(name, text)) {
    name = intern(text);
    guess.store(name, std::memory_order_relaxed);
  }
  if (is_constant(address)) {
    constants[address % constants.size()].store((address << 8U) | name, std::memory_order_release);
  }
  return name;
}

const char* text(Name name) {
  return entries[name].ready.load(std::memory_order_acquire) ? entries[name].text.data() : nullptr;
}

void trust_constants_of(const void* code) {
  // The first call also interns the functions and the data types, in the order that gives them their fixed numbers.
  if (n_entries == 0) {
    n_entries = kFirstFunc;
    std::for_each(abi::kFuncs.begin(), abi::kFuncs.end(), intern);
    std::for_each(abi::kDtypes.begin(), abi::kDtypes.end(), intern);
  }
  if (code == trusted_code) {
    return;
  }
  // Another NCCL may have been loaded where the last one was.
  trusted_code = code;
  for (Range& range : constant_ranges) {
    range.end = 0;
  }
  for (auto& entry : constants) {
    entry.store(0, std::memory_order_relaxed);
  }
  size_t count = 0;
  dl_iterate_phdr(collect_ranges, &count);
}

}  // namespace ncclprof::plugin::names
