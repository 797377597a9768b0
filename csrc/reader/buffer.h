// A vector for a column that is about to be overwritten.
#pragma once

#include <memory>
#include <new>
#include <utility>
#include <vector>

namespace ncclprof::reader {

template <class T>
struct NonZeroingAllocator : std::allocator<T> {
  template <class Other>
  struct rebind {  // NOLINT(readability-identifier-naming)
    using other = NonZeroingAllocator<Other>;
  };

  NonZeroingAllocator() = default;
  template <class Other>
  explicit NonZeroingAllocator(const NonZeroingAllocator<Other>& /*other*/) {}

  // A vector calls this for an element that is given no value. All others are constructed in the usual way.
  void construct(T* place) { ::new (static_cast<void*>(place)) T; }
};

// Unlike a plain vector, this leaves new elements undefined unless it is given a value for them.
template <class T>
using Buffer = std::vector<T, NonZeroingAllocator<T>>;

}  // namespace ncclprof::reader
