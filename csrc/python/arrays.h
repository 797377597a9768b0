// Passes columns between C++ and NumPy without copying them.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <memory>
#include <stdexcept>
#include <utility>
#include <vector>

namespace ncclprof::python {

template <class T>
using InputArray = nanobind::ndarray<const T, nanobind::ndim<1>, nanobind::c_contig, nanobind::device::cpu>;

// Moves a vector into a NumPy array, whose elements may have another type of the same size.
template <class Element = void, class T, class Allocator>
nanobind::object to_array(std::vector<T, Allocator>& column) {
  using Vector = std::vector<T, Allocator>;
  using Shown = std::conditional_t<std::is_void_v<Element>, T, Element>;
  static_assert(sizeof(Shown) == sizeof(T));
  auto owned = std::make_unique<Vector>(std::move(column));
  owned->reserve(1);  // NumPy wants an address even for nothing.
  void* data = owned->data();
  const size_t size = owned->size();
  const nanobind::capsule owner(owned.release(), [](void* pointer) noexcept { delete static_cast<Vector*>(pointer); });
  return nanobind::ndarray<nanobind::numpy, Shown, nanobind::ndim<1>>(data, {size}, owner).cast();
}

template <class Array>
void require_length(const Array& column, size_t n_rows) {
  if (column.size() != n_rows) {
    throw std::invalid_argument("the columns differ in length");
  }
}

void define_columns(nanobind::module_& module);
void define_fields(nanobind::module_& module);
void define_reader(nanobind::module_& module);

}  // namespace ncclprof::python
