// Mutates a trace file's blocks, mends their checksums, and decodes the result.
//
//   fuzz_decoder SEED ROUNDS FILE...
//
// Built with -DLIBFUZZER -fsanitize=fuzzer, it is a libFuzzer target instead.

#include <algorithm>
#include <fstream>
#include <iostream>
#include <iterator>
#include <memory>
#include <numeric>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "format/stream_decoder.h"
#include "reader/worker_records.h"

namespace {

using namespace ncclprof::format;  // NOLINT(google-build-using-namespace)

// Rewrites every block with a correct checksum. Otherwise nearly every mutation would be rejected there.
std::string with_good_checksums(std::string_view bytes) {
  std::string out;
  BlockWriter writer;
  while (bytes.size() >= kBlockHeadBytes) {
    if (read_marker(bytes)) {
      writer.begin_segment(out);
      bytes.remove_prefix(kMarkerBytes);
      continue;
    }
    Cursor head(bytes);
    const auto kind = static_cast<BlockKind>(head.take_byte());
    const std::string_view payload = bytes.substr(kBlockHeadBytes, head.take_fixed(3));
    writer.add(out, kind, payload);
    bytes.remove_prefix(kBlockHeadBytes + payload.size());
  }
  return out;
}

// Throws if the columns are not what Python relies on.
void check(const ncclprof::reader::Columns& columns, size_t n_shapes) {
  const auto& [ops, channels, summary, members] = columns;
  const auto is_known = [&](int32_t shape) { return static_cast<size_t>(shape) < n_shapes; };
  const size_t n_channels = std::accumulate(ops.n_channels.begin(), ops.n_channels.end(), size_t{0});
  if (!std::is_sorted(ops.kernel.begin(), ops.kernel.end()) || ops.is_call_time.size() != ops.number.size() ||
      ops.offset_ns.size() != ops.number.size() || channels.end.size() != n_channels ||
      summary.n_timed.size() != ops.number.size() || !std::all_of(ops.shape.begin(), ops.shape.end(), is_known)) {
    throw std::logic_error("the columns are inconsistent");
  }
}

// Decodes the bytes in two halves, as a reader that resumes does. Returns the number of operations released.
size_t decode(std::string_view bytes) {
  const auto shapes = std::make_shared<Interner>();
  const auto decoder = std::make_shared<StreamDecoder>(shapes);
  size_t n_ops = 0;
  for (const bool is_final : {false, true}) {
    try {
      bytes.remove_prefix(decoder->read(is_final ? bytes : bytes.substr(0, bytes.size() / 2), is_final));
    } catch (const NewerFormat&) {
      return 0;
    }
    for (const auto& [number, context] : decoder->stream().contexts) {
      ncclprof::reader::WorkerRecords worker(decoder);
      ncclprof::reader::Columns columns;
      worker.set_members({number});
      worker.append_to(columns);
      check(columns, shapes->all().size());
      const size_t n_released = columns.ops.number.size() / (is_final ? 1 : 2);
      worker.release(0, n_released, is_final);
      n_ops += n_released;
    }
  }
  return n_ops;
}

}  // namespace

#ifdef LIBFUZZER

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  decode({data, size});
  decode(with_good_checksums({data, size}));
  return 0;
}

#else

namespace {

void mutate(std::string& bytes, std::mt19937_64& random) {
  const size_t at = random() % bytes.size();
  const size_t length = std::min<size_t>(1 + (random() % 12), bytes.size() - at);
  const uint64_t kind = random() % 8;
  if (kind == 0) {
    bytes.insert(at, bytes.substr(random() % bytes.size(), random() % 200));
  } else if (kind == 1) {
    bytes.resize(at + 1);
  } else if (kind == 2) {
    bytes.replace(at, length, length, random() % 2 == 0 ? '\xff' : '\0');
  } else {
    bytes[at] = static_cast<char>(random());
  }
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> arguments(argv, argv + argc);
  std::mt19937_64 random(std::stoull(arguments.at(1)));
  size_t n_ops = 0;
  for (size_t file = 3; file < arguments.size(); ++file) {
    std::ifstream in(arguments[file], std::ios::binary);
    const std::string original{std::istreambuf_iterator<char>(in), {}};
    for (int round = std::stoi(arguments[2]); round > 0; --round) {
      std::string bytes = original;
      for (uint64_t n = 1 + (random() % 4); n > 0; --n) {
        mutate(bytes, random);
      }
      n_ops += decode(round % 4 == 0 ? bytes : with_good_checksums(bytes));
    }
  }
  std::cout << n_ops << '\n';
  return 0;
} catch (const std::exception& error) {
  std::cerr << "fuzz_decoder: " << error.what() << '\n';
  return 1;
}

#endif
