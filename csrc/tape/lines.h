// Formats NCCL's calls as the lines of a tape: a log with one line of JSON for each call to the profiler plugin.
// examples/tapes/README.md describes the format.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "abi/caller.h"
#include "abi/vocabulary.h"

namespace ncclprof::tape {

// Builds one line, which is a JSON object. Every context, handle and parent must already have been replaced by the
// small number that stands for it on the tape.
class Line {
 public:
  Line(int version, int64_t time_ns, int thread) : version_(version), time_ns_(time_ns), thread_(thread) {}

  std::string init(const void* context, const abi::Membership& comm, int pid, uint32_t mask);
  std::string start(const void* context, const void* handle, const abi::Event& event);
  std::string state(const void* handle, const abi::StateChange& change);
  std::string stop(const void* handle, uint64_t cpu_ns);
  std::string finalize(const void* context);

 private:
  Line& begin(const char* call);
  std::string end();
  Line& raw(const char* key, std::string_view value);
  template <class Integer>
  Line& number(const char* key, Integer value) {
    return raw(key, std::to_string(value));
  }
  Line& pointer(const char* key, const void* value) { return number(key, reinterpret_cast<uintptr_t>(value)); }
  Line& text(const char* key, const char* value);
  Line& stamp(uint64_t cpu_ns);
  // `add_details` adds the fields that depend on the event's type. It uses `add_call` for those that describe the
  // application's call, and `add_task` for those of a Coll or P2p event.
  void add_call(const abi::Event& event);
  void add_task(const abi::Event& event);
  void add_details(const abi::Event& event);

  int version_;
  int64_t time_ns_;
  int thread_;
  std::string out_;
};

}  // namespace ncclprof::tape
