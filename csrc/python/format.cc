// The Python module nccl_prof._format. This file binds the decoder of format/stream_decoder.h. fields.cc binds a
// block's values, and reader.cc the reader's inner loops.

#include <nanobind/nanobind.h>
#include <nanobind/stl/shared_ptr.h>

#include <algorithm>
#include <memory>
#include <string_view>

#include "format/stream_decoder.h"
#include "python/arrays.h"

namespace nb = nanobind;

namespace ncclprof::format {
namespace {

using python::InputArray;
using python::to_array;

std::string_view view(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }
nb::bytes to_bytes(std::string_view bytes) { return nb::bytes(bytes.data(), bytes.size()); }

nb::list to_list(const std::vector<std::string>& strings, size_t first) {
  nb::list list;
  for (size_t i = first; i < strings.size(); ++i) {
    list.append(to_bytes(strings[i]));
  }
  return list;
}

nb::object first_segment(const nb::bytes& bytes) {
  const std::optional<SegmentStart> start = find_segment(view(bytes), 0);
  return start ? nb::object(nb::make_tuple(start->offset, to_bytes(start->process))) : nb::none();
}

// Returns the fields of nccl_prof.reader.streams.ContextTotals.
nb::tuple totals_of(const DecodedContext& context) {
  const RecordTotals& totals = context.decoder.totals;
  const Records& held = context.decoder.records;
  return nb::make_tuple(context.decoder_segment != 0, context.counters_segment,
                        nb::make_tuple(totals.first_ops, totals.first_channels),
                        nb::make_tuple(held.ops.size(), held.channels.size()),
                        nb::make_tuple(context.missing.ops, context.missing.channels),
                        nb::make_tuple(context.missing_before.ops, context.missing_before.channels), totals.stray_ends,
                        totals.orphan_channels, totals.recovered_calls, totals.largest_peer, totals.latest_call_ns);
}

nb::list describe_contexts(StreamDecoder& decoder) {
  nb::list contexts;
  for (const auto& [number, context] : decoder.stream().contexts) {
    contexts.append(nb::make_tuple(number, to_bytes(context.identity), to_bytes(context.counters), totals_of(context)));
  }
  return contexts;
}

// Removes the rarer records, such as transfers. Returns (context, arrays by kind, texts) for each context with some.
nb::list take_details(StreamDecoder& decoder) {
  nb::list taken;
  for (auto& [number, context] : decoder.stream().contexts) {
    Records& records = context.decoder.records;
    if (std::all_of(records.details.begin(), records.details.end(), [](const auto& rows) { return rows.empty(); })) {
      continue;
    }
    nb::dict details;
    for (size_t kind = 0; kind < records.details.size(); ++kind) {
      if (!records.details[kind].empty()) {
        details[kDetailLayouts[kind].name] = to_array(records.details[kind]);
      }
    }
    taken.append(nb::make_tuple(number, details, to_list(records.texts, 0)));
    records.texts.clear();
  }
  return taken;
}

void discard_records(StreamDecoder& decoder) {
  for (auto& [number, context] : decoder.stream().contexts) {
    context.decoder.records = {};
    context.decoder.index_open_channels();
  }
}

// Replaces a context's channels with ones that were made from its network transfers, unless NCCL has reported real
// ones.
void set_channels(StreamDecoder& decoder, uint32_t number, const InputArray<int64_t>& op,
                  const InputArray<int64_t>& start, const InputArray<int64_t>& end,
                  const InputArray<uint8_t>& channel) {
  EventDecoder& events = decoder.context(number).decoder;
  if (events.totals.first_channels > 0) {
    return;
  }
  events.records.channels.clear();
  for (size_t row = 0; row < std::min({op.size(), start.size(), end.size(), channel.size()}); ++row) {
    events.records.channels.push_back({op(row), start(row), end(row), channel(row)});
  }
  events.index_open_channels();
}

void define_decoder(nb::module_& module) {
  nb::class_<Interner>(module, "Interner").def(nb::init<>()).def("since", [](const Interner& self, size_t first) {
    return to_list(self.all(), first);
  });
  nb::class_<StreamDecoder>(module, "StreamDecoder")
      .def(nb::init<std::shared_ptr<Interner>>(), nb::arg("shapes").none())
      .def("read", [](StreamDecoder& self, const nb::bytes& bytes, bool is_file_end,
                      size_t enough) { return self.read(view(bytes), is_file_end, enough); })
      .def_prop_ro("block_progress", &StreamDecoder::block_progress)
      .def_prop_ro("first_process", [](StreamDecoder& self) { return to_bytes(self.stream().first_process); })
      .def_prop_ro("last_process", [](StreamDecoder& self) { return to_bytes(self.stream().last_process); })
      .def_prop_ro("heartbeat", [](StreamDecoder& self) { return to_bytes(self.stream().heartbeat); })
      .def_prop_ro("last_write_ns", [](StreamDecoder& self) { return self.stream().last_write_ns; })
      .def_prop_ro("damaged_bytes", [](StreamDecoder& self) { return self.stream().damaged_bytes; })
      .def_prop_ro("gaps", [](StreamDecoder& self) { return self.stream().gaps; })
      .def_prop_ro("cut_short", [](StreamDecoder& self) { return self.stream().cut_short; })
      .def_prop_ro("n_identity_changes", [](StreamDecoder& self) { return self.stream().n_identity_changes; })
      .def("latest_op",
           [](StreamDecoder& self, uint32_t number) { return self.context(number).decoder.totals.latest_op; })
      .def("describe_contexts", describe_contexts)
      .def("take_details", take_details)
      .def("discard_records", discard_records)
      .def("set_channels", set_channels);
}

void define(nb::module_& module) {
  nb::set_leak_warnings(false);  // The commands save time by not freeing their objects as they exit.
  const nb::exception<NewerFormat> newer(module, "NewerFormatError");
  const nb::exception<Malformed> malformed(module, "MalformedError");
  module.attr("VERSION") = kVersion;
  module.attr("MAGIC") = to_bytes(kMagic);
  module.attr("SUFFIX") = nb::str(kSuffix.data(), kSuffix.size());
  nb::dict layouts;
  for (auto kind = static_cast<size_t>(Detail::kCall); kind < kDetailLayouts.size(); ++kind) {
    layouts[kDetailLayouts[kind].name] = kDetailLayouts[kind].columns;
  }
  module.attr("DETAIL_COLUMNS") = layouts;
  module.def("first_segment", first_segment);
  define_decoder(module);
  python::define_fields(module);
  python::define_columns(module);
  python::define_reader(module);
}

}  // namespace
}  // namespace ncclprof::format

NB_MODULE(_format, module) { ncclprof::format::define(module); }  // NOLINT
