// A hash table of integers, with open addressing.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace ncclprof::reader {

// Numbers distinct values in the order in which they first come.
class HashTable {
 public:
  uint32_t number_of(int64_t value) {
    const size_t slot = find(value);
    if (slots_[slot] != kFree) {
      return slots_[slot];
    }
    const auto number = static_cast<uint32_t>(values_.size());
    slots_[slot] = number;
    values_.push_back(value);
    if (2 * values_.size() > slots_.size()) {
      grow();
    }
    return number;
  }

  [[nodiscard]] const std::vector<int64_t>& values() const { return values_; }

 private:
  static constexpr uint32_t kFree = UINT32_MAX;

  // Returns the value's slot, or the free one where it belongs. This is Fibonacci hashing with linear probing.
  [[nodiscard]] size_t find(int64_t value) const {
    size_t slot = (static_cast<uint64_t>(value) * 0x9E3779B97F4A7C15U) >> (64U - n_bits_);
    while (slots_[slot] != kFree && values_[slots_[slot]] != value) {
      slot = (slot + 1) & (slots_.size() - 1);
    }
    return slot;
  }

  void grow() {
    n_bits_ += 2;
    slots_.assign(size_t{1} << n_bits_, kFree);
    for (size_t number = 0; number < values_.size(); ++number) {
      slots_[find(values_[number])] = static_cast<uint32_t>(number);
    }
  }

  unsigned n_bits_ = 10;
  std::vector<uint32_t> slots_ = std::vector<uint32_t>(size_t{1} << n_bits_, kFree);
  std::vector<int64_t> values_;
};

}  // namespace ncclprof::reader
