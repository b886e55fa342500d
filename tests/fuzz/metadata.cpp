// Fuzzes a worker's metadata, and uses each region that it names.
#include <weft/weft.hpp>

#include "engine/support/text.hpp"
#include "fuzz/checksums.hpp"

namespace weft::fuzz {
namespace {

using namespace detail;

void try_blob(Bytes blob) {
  static const Context context;
  const Result<Metadata> metadata = attempt([&] { return context.import_metadata(blob); });
  if (!metadata) {
    require(metadata.error() == Errc::invalid_key || metadata.error() == Errc::limit_exceeded,
            "a bad blob fails with invalid_key or limit_exceeded");
    return require(printable(metadata.message()) == metadata.message(), "a refusal is one line of text");
  }
  require(printable(metadata->name + metadata->address) == metadata->name + metadata->address &&
              std::max(metadata->name.size(), metadata->address.size()) <= 4096,
          "the name and the address are short texts");
  require(metadata->data.size() + metadata->regions.size() * 60 < blob.size(), "a blob gives no more than it holds");
  for (const auto& [name, region] : metadata->regions) {
    require(&metadata->region(name) == &region, "each region is found by its name");
    const Result<RemotePageTable> table = attempt([&] { return RemotePageTable{region, 4096}; });
    require(!table || table->size() == region.size() / 4096, "a region holds as many pages as fit");
  }
}

}  // namespace

void try_input(Bytes input) {
  try_blob(input);
  // Again with its size and checksums mended, as anyone can.
  constexpr std::size_t place_of_size = 4;
  if (input.size() < place_of_size + 2 * sizeof(std::uint32_t)) return;
  std::vector<std::byte> mended{input.begin(), input.end()};
  put_bytes(&mended[place_of_size], bytes_of(static_cast<std::uint32_t>(input.size())));
  mend_checksums(mended);
  try_blob(mended);
}

std::vector<std::string> seeds() {
  const Context context;
  const Worker worker{context, {.mode = Mode::inline_progress, .name = "pr\u00e9fill"}};
  const Region region = context.allocate(8192);
  const Key key = region.key();
  return {text_of(worker.metadata("127.0.0.1:7400")),
          text_of(worker.metadata("[::1]:1", {{"b", key}, {"a", key}, {"", key}}, "data"))};
}

}  // namespace weft::fuzz
