// Wrappers for the operating system that are safe inside someone else's process.
//
// They raise no signal that could kill the job, and free nothing that the job's threads may still be reading.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace ncclprof::plugin {

// Returns the first line of a file, or empty text if it cannot be read.
std::string first_line_of(const char* path);
// Returns the value of an environment variable, or empty text if it is not set.
std::string environment(const char* name);
// Sets a variable from text such as "NAME=value", which must stay valid. Unlike setenv, this never
// frees or changes memory that another thread's getenv may be reading.
void add_to_environment(const char* assignment);
std::string describe_errno(int error);
// Returns 64 random bits without blocking. If the kernel gives none, it makes them from the pid and the time.
uint64_t random_token();
// Maps zeroed pages, which use no memory until they are touched. Throws std::bad_alloc.
void* map_zeroed(size_t bytes);

// Allocates this thread's exception state now. Otherwise its first exception would do that, and would abort the
// process if memory had run out.
void prepare_for_exceptions();

// Prints one line on stderr, and keeps it for the trace.
void warn(const std::string& message);
// Prints a warning without allocating, for use where an allocation may just have failed.
void warn_without_memory(const char* what, const char* why) noexcept;
// Returns the messages that `warn` has kept, one on each line. Those that did not fit in 2 KiB are left out.
std::string warnings_so_far();
// Resets the warnings in the child of a fork, where their lock may be held by a thread that no longer exists.
void forget_warnings();

}  // namespace ncclprof::plugin
