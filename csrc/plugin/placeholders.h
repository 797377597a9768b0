// Fills in the placeholders of NCCL_PROF_DIR. nccl_base/plugin_settings.py does the same, and the two must agree.
#pragma once

#include <string>
#include <string_view>

namespace ncclprof::plugin {

// Replaces each {job}, {user} and {host}, and keeps all other text. A value can put no slash and no ".." component into
// the path.
std::string fill_placeholders(std::string_view pattern);

}  // namespace ncclprof::plugin
