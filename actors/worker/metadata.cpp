// A blob of metadata is a header, a run of fields, and a checksum over both. A field is a length and that many bytes.
// The fields are the worker's name, its address, the caller's data, and then a name and a key for each region.
#include <algorithm>
#include <set>

#include "actors/worker/worker_core.hpp"
#include "transports/net/address.hpp"

namespace weft {
namespace detail {
namespace {

constexpr std::array<std::uint8_t, 3> metadata_mark{0xd7, 'W', 'M'};
constexpr std::uint8_t metadata_format = 1;

struct MetadataHeader {
  std::array<std::uint8_t, 3> mark = metadata_mark;
  std::uint8_t format = metadata_format;
  std::uint32_t size = 0;  // Of the whole blob.
  ContextId context{};
};
static_assert(sizeof(MetadataHeader) == 24);
using FieldLength = std::uint32_t;
using Checksum = std::uint32_t;

/// For the address, and the names of the worker and the regions.
void check_text_size(const char* operation, std::size_t size) {
  constexpr std::size_t longest = 4096;
  if (size <= longest) return;
  make_error(Errc::limit_exceeded, operation, ": a name or address has ", size, " bytes, and the limit is ", longest)
      .raise();
}

void check_blob_size(const char* operation, std::size_t size) {
  if (size <= Metadata::max_size) return;
  make_error(Errc::limit_exceeded, operation, ": the blob has ", size, " bytes, and the limit is ",
             size_text(Metadata::max_size), ". Send large data in a message.")
      .raise();
}

void check_keys(const NamedKeys& keys, const ContextId& context) {
  std::set<std::string_view> names;
  for (const auto& [name, key] : keys) {
    check_text_size("metadata", name.size());
    const std::string subject = concat("metadata: the region \"", printable(name), "\" ");
    if (printable(name) != name)
      make_error(Errc::invalid_argument, subject, "has a name with a control character, or that is not UTF-8").raise();
    if (!names.insert(name).second) make_error(Errc::invalid_argument, subject, "is given twice").raise();
    if (key.size() == 0) make_error(Errc::invalid_argument, subject, "has an empty key").raise();
    if (decode_key(key).context != context)
      make_error(Errc::invalid_argument, subject, "belongs to another context, which this worker does not serve")
          .raise();
  }
}

template <class... Parts>
[[noreturn]] void refuse_blob(const Parts&... parts) {
  make_error(Errc::invalid_key, "import_metadata: ", parts..., ". Pass exactly the bytes that metadata() gave.")
      .raise();
}

/// Takes the header and the checksum off `blob`, if it is whole.
MetadataHeader unwrap(Bytes& blob) {
  check_blob_size("import_metadata", blob.size());
  const Bytes whole = blob;
  MetadataHeader header;
  if (!take_front(blob, header) || header.mark != metadata_mark || blob.size() < sizeof(Checksum))
    refuse_blob("these ", whole.size(),
                " bytes do not begin like Weft's metadata, so they are damaged or something else");
  if (header.format != metadata_format)
    refuse_blob("the metadata has format ", header.format, ", so it is damaged or from another release of Weft");
  if (header.size != whole.size())
    refuse_blob("the metadata is damaged: it has ", whole.size(), " bytes, and says that it has ", header.size);
  const Checksum sum = checksum(whole.first(whole.size() - sizeof(Checksum)));
  if (!std::ranges::equal(bytes_of(sum), whole.last(sizeof sum)))
    refuse_blob("the metadata is damaged: its checksum does not match");
  blob = blob.first(blob.size() - sizeof sum);
  return header;
}

Bytes take_field(Bytes& fields) {
  FieldLength length = 0;
  if (!take_front(fields, length) || length > fields.size())
    refuse_blob("the metadata is damaged: a field reaches past its end");
  return std::exchange(fields, fields.subspan(length)).first(length);
}

std::string take_text_field(Bytes& fields) {
  const Bytes field = take_field(fields);
  check_text_size("import_metadata", field.size());
  std::string text{reinterpret_cast<const char*>(field.data()), field.size()};
  if (printable(text) != text)
    refuse_blob("the metadata is damaged: \"", printable(text.substr(0, 64)), "\" is not text");
  return text;
}

}  // namespace
}  // namespace detail

std::vector<std::byte> Worker::metadata(std::string_view address, const NamedKeys& keys, ConstBuffer data) const {
  using namespace detail;
  const ContextId& context = checked(core_).domain.id;
  check_text_size("metadata", address.size());
  if (printable(address) != address || HostPort::parse(address).port == 0)
    make_error(Errc::invalid_argument, "metadata: no peer can connect to \"", printable(address), "\"").raise();
  check_keys(keys, context);
  std::vector<Bytes> fields{std::as_bytes(std::span{core_->name}), std::as_bytes(std::span{address}),
                            host_bytes("metadata", "the data", data)};
  for (const auto& [region_name, key] : keys)
    fields.insert(fields.end(), {std::as_bytes(std::span{region_name}), Bytes{key}});

  std::size_t size = sizeof(MetadataHeader) + sizeof(Checksum);
  for (const Bytes field : fields) size += sizeof(FieldLength) + field.size();
  check_blob_size("metadata", size);
  std::vector<std::byte> blob(size);
  std::byte* end =
      put_bytes(blob.data(), bytes_of(MetadataHeader{.size = static_cast<std::uint32_t>(size), .context = context}));
  for (const Bytes field : fields)
    end = put_bytes(put_bytes(end, bytes_of(static_cast<FieldLength>(field.size()))), field);
  put_bytes(end, bytes_of(checksum({blob.data(), end})));
  return blob;
}

// NOLINTNEXTLINE(readability-convert-member-functions-to-static): its keys belong to a context as any others do.
Metadata Context::import_metadata(ConstBuffer blob) const {
  using namespace detail;
  Bytes fields = host_bytes("import_metadata", "the blob", blob);
  Metadata metadata;
  Internals::context(metadata) = unwrap(fields).context;
  metadata.name = take_text_field(fields);
  metadata.address = take_text_field(fields);
  const Bytes data = take_field(fields);
  metadata.data.assign(data.begin(), data.end());
  while (!fields.empty()) {
    std::string name = take_text_field(fields);
    if (!Internals::places(metadata).emplace(name, metadata.regions.size()).second)
      refuse_blob("the metadata is damaged: two regions are named \"", name, "\"");
    metadata.regions.emplace_back(std::move(name), detail::import_key(take_field(fields)));
  }
  return metadata;
}

const RemoteRegion& Metadata::region(std::string_view region_name) const {
  // The caller may have changed `regions` since the import, so the index is only a hint.
  if (const auto place = places_.find(region_name);
      place != places_.end() && place->second < regions.size() && regions[place->second].first == region_name) {
    return regions[place->second].second;
  }
  const auto found = std::ranges::find(regions, region_name, &decltype(regions)::value_type::first);
  if (found != regions.end()) return found->second;
  detail::make_error(Errc::invalid_argument, "the metadata of \"", name, "\" has no region named \"",
                     detail::printable(region_name), "\"")
      .raise();
}

}  // namespace weft
