// The Python module nccl_prof._labels, with which a job labels its steps and regions. It wraps nccl_prof.h.
// It is in C++ because a label may cost at most a microsecond.

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "include/nccl_prof.h"

namespace nb = nanobind;

namespace ncclprof::labels {
namespace {

constexpr int64_t kLastStep = (uint64_t{1} << 47U) - 2;

void step(std::optional<int64_t> number) {
  if (number && (*number < 0 || *number > kLastStep)) {
    throw nb::value_error("a step's number is from 0 to 2**47 - 2");
  }
  nccl_prof_set_step(number.value_or(-1));
}

class Region {
 public:
  explicit Region(const char* name) : name_(name) {}

  void enter() { open_.push_back(nccl_prof_region_begin(name_.c_str())); }
  void exit(nb::handle /*type*/, nb::handle /*value*/, nb::handle /*traceback*/) {
    if (!open_.empty()) {
      nccl_prof_region_end(open_.back());
      open_.pop_back();
    }
  }

 private:
  std::string name_;
  std::vector<uint64_t> open_;  // This is a stack, because a region may be entered again before it is left.
};

void define(nb::module_& module) {
  // A training script may keep a region until the interpreter has gone.
  nb::set_leak_warnings(false);
  module.def("step", step, nb::arg("number") = nb::none(),
             "Begins the next step, or the one with this number. The first is 0.");
  module.def("pause", nccl_prof_pause, "Stops recording. Calls are still counted.");
  module.def("resume", nccl_prof_resume, "Records again.");
  nb::class_<Region>(module, "region", "A `with` block that labels the NCCL calls made meanwhile, on any thread.")
      .def(nb::init<const char*>(), nb::arg("name"))
      .def("__enter__", &Region::enter)
      .def("__exit__", &Region::exit, nb::arg().none(), nb::arg().none(), nb::arg().none());
}

}  // namespace
}  // namespace ncclprof::labels

NB_MODULE(_labels, module) { ncclprof::labels::define(module); }  // NOLINT
