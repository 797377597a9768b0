// The part of nccl_prof._format that reads the keyed values of a block. nccl_prof/_format.pyi describes each method.
//
// A large job has a hundred thousand blocks and looks values up millions of times, so they stay encoded.

#include "format/fields.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>

#include <algorithm>
#include <array>
#include <optional>
#include <string>
#include <string_view>

#include "format/wire.h"
#include "python/arrays.h"

namespace nb = nanobind;

namespace ncclprof::python {
namespace {

using format::Key;
using format::kKeyNames;

std::string_view view(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

// The objects here are kept for good, because Python may be gone by the time that static objects are destroyed.
nb::handle name_of(Key key) {
  static std::array<PyObject*, kKeyNames.size()> names{};
  PyObject*& name = names.at(static_cast<size_t>(key));
  name = name != nullptr ? name : PyUnicode_InternFromString(kKeyNames.at(static_cast<size_t>(key)));
  return name;
}

Key key_of(nb::handle name) {
  static const nb::handle kNumbers = [] {
    const nb::dict numbers;
    for (size_t number = 1; number < kKeyNames.size(); ++number) {
      numbers[name_of(static_cast<Key>(number))] = number;
    }
    return numbers.inc_ref();
  }();
  PyObject* number = PyDict_GetItem(kNumbers.ptr(), name.ptr());
  if (number == nullptr) {
    throw nb::key_error(nb::str(name).c_str());
  }
  return static_cast<Key>(PyLong_AsLong(number));
}

class FieldValues {
 public:
  // A block that cannot be parsed has no values.
  explicit FieldValues(std::string_view encoded) {
    try {
      const auto note = [&](Key /*key*/, auto /*value*/) { has_values_ = true; };
      format::read_fields(encoded, note, note);
      encoded_ = encoded;
    } catch (const format::Malformed&) {
      has_values_ = false;
    }
  }

  [[nodiscard]] bool has_values() const { return has_values_; }
  [[nodiscard]] nb::bytes encoded() const { return nb::bytes(encoded_.data(), encoded_.size()); }

  [[nodiscard]] bool contains(nb::handle name) const {
    const Value value = find(name);
    return value.number || value.bytes;
  }

  [[nodiscard]] std::optional<uint64_t> token(nb::handle name) const { return find(name).number; }
  [[nodiscard]] std::optional<int64_t> number(nb::handle name) const {
    return within(name, 1 - format::kMaxSaneValue, format::kMaxSaneValue - 1);
  }
  [[nodiscard]] std::optional<int64_t> small(nb::handle name) const { return within(name, 0, INT32_MAX); }
  [[nodiscard]] int64_t count(nb::handle name) const { return within(name, 0, format::kMaxSaneValue - 1).value_or(0); }
  [[nodiscard]] FieldValues nested(nb::handle name) const { return FieldValues(find(name).bytes.value_or("")); }

  [[nodiscard]] nb::object text(nb::handle name) const {
    const std::optional<std::string_view> bytes = find(name).bytes;
    if (!bytes) {
      return nb::none();
    }
    std::string text(*bytes);
    std::replace(text.begin(), text.end(), '\0', '\xFF');  // That is never UTF-8, so it too becomes U+FFFD.
    return nb::steal(PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "replace"));
  }

  [[nodiscard]] nb::list nonzero(const nb::dict& names) const {
    nb::list found;
    const auto on_number = [&](Key key, int64_t value) {
      if (value != 0 && names.contains(name_of(key))) {
        found.append(name_of(key));
      }
    };
    format::read_fields(encoded_, on_number, [](Key /*key*/, std::string_view /*value*/) {});
    return found;
  }

 private:
  struct Value {
    std::optional<int64_t> number;
    std::optional<std::string_view> bytes;
  };

  // If a key comes twice, its last value counts.
  [[nodiscard]] Value find(nb::handle name) const {
    const Key wanted = key_of(name);
    Value found;
    format::read_fields(
        encoded_, [&](Key key, int64_t value) { found = key == wanted ? Value{value, {}} : found; },
        [&](Key key, std::string_view value) { found = key == wanted ? Value{{}, value} : found; });
    return found;
  }

  [[nodiscard]] std::optional<int64_t> within(nb::handle name, int64_t low, int64_t high) const {
    const std::optional<int64_t> value = find(name).number;
    return value && low <= *value && *value <= high ? value : std::nullopt;
  }

  std::string encoded_;
  bool has_values_ = false;
};

FieldValues encode_fields(const nb::dict& values) {
  format::Fields fields;
  for (const auto& [name, value] : values) {
    if (nb::isinstance<nb::bytes>(value)) {
      fields.bytes(key_of(name), view(nb::borrow<nb::bytes>(value)));
    } else {
      fields.number(key_of(name), nb::cast<int64_t>(value));
    }
  }
  return FieldValues(fields.encoded());
}

}  // namespace

void define_fields(nb::module_& module) {
  const auto construct = [](FieldValues* self, const nb::bytes& encoded) { new (self) FieldValues(view(encoded)); };
  nb::class_<FieldValues>(module, "Fields")
      .def("__init__", construct)
      .def("__bool__", &FieldValues::has_values)
      .def("__contains__", &FieldValues::contains)
      .def("__reduce__",
           [](const FieldValues& self) {
             return nb::make_tuple(nb::type<FieldValues>(), nb::make_tuple(self.encoded()));
           })
      .def_prop_ro("encoded", &FieldValues::encoded)
      .def("token", &FieldValues::token)
      .def("number", &FieldValues::number)
      .def("small", &FieldValues::small)
      .def("count", &FieldValues::count)
      .def("text", &FieldValues::text)
      .def("nested", &FieldValues::nested)
      .def("nonzero", &FieldValues::nonzero);
  module.def("encode_fields", encode_fields);
}

}  // namespace ncclprof::python
