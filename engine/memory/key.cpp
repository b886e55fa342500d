// The bytes of a key: a mark with a version, the fields, and a checksum over both.
#include "engine/memory/key.hpp"

#include <algorithm>
#include <bit>
#include <boost/algorithm/hex.hpp>
#include <boost/crc.hpp>

#include "engine/memory/internals.hpp"
#include "engine/support/text.hpp"

namespace weft {
namespace detail {
namespace {

static_assert(std::endian::native == std::endian::little, "keys and frames are little-endian");

/// The first byte is not printable, which tells the bytes from the text.
constexpr std::array<std::uint8_t, 3> mark{0xd7, 'W', 'K'};
constexpr std::uint8_t format_version = 2;

struct Encoded {
  std::array<std::uint8_t, 3> mark;
  std::uint8_t version;
  Access access;
  Location location;
  std::uint8_t flags;  // Bit 3: a grant. Bits 0 to 2: the misalignment.
  ContextId context;
  Handle handle;
  std::uint64_t size;
  std::uint64_t address;
};
static_assert(sizeof(Encoded) == 56);
constexpr std::size_t key_size = sizeof(Encoded) + sizeof(std::uint32_t);

template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  make_error(Errc::invalid_key, "import_key: ", parts..., ". Pass exactly the bytes or the text of a key.").raise();
}

KeyFields decode_bytes(Bytes bytes) {
  if (bytes.size() < mark.size() + 1 || !std::ranges::equal(bytes.first(mark.size()), bytes_of(mark))) {
    refuse("these ", bytes.size(),
           " bytes do not begin like a Weft key, so they are damaged or something else, such as a page table's key for "
           "import_table");
  }
  const auto version = static_cast<unsigned>(bytes[mark.size()]);
  if (version != format_version)
    refuse("the key has format ", version, ", so it is damaged or from another release of Weft");
  Encoded encoded{};
  std::uint32_t sum = 0;
  Bytes rest = bytes;
  if (!take_front(rest, encoded) || !take_front(rest, sum) || !rest.empty()) {
    refuse("the key is damaged: it has ", bytes.size(), " bytes, not ", key_size);
  }
  if (sum != checksum(bytes_of(encoded)) || encoded.access > Access::read_write ||
      static_cast<std::size_t>(encoded.location.kind) >= memory_kinds) {
    refuse("the key is damaged: its checksum does not match");
  }
  return {.context = encoded.context,
          .handle = encoded.handle,
          .size = encoded.size,
          .access = encoded.access,
          .location = encoded.location,
          .is_grant = (encoded.flags & 8U) != 0,
          .misalignment = static_cast<std::uint8_t>(encoded.flags & 7U),
          .address = encoded.address};
}

}  // namespace

std::uint32_t checksum(Bytes bytes) {
  boost::crc_32_type crc;
  crc.process_bytes(bytes.data(), bytes.size());
  return crc.checksum();
}

std::string Location::name() const { return kind == MemoryKind::cuda ? concat("GPU ", device) : "host memory"; }

const char* access_name(Access access) noexcept {
  static constexpr std::array names{"no access", "read access", "write access", "read and write access"};
  return names[static_cast<unsigned>(access) & 3U];
}

Key encode_key(const KeyFields& fields) {
  const Encoded encoded{.mark = mark,
                        .version = format_version,
                        .access = fields.access,
                        .location = fields.location,
                        .flags = static_cast<std::uint8_t>((fields.is_grant ? 8U : 0U) | fields.misalignment),
                        .context = fields.context,
                        .handle = fields.handle,
                        .size = fields.size,
                        .address = fields.address};
  Key key;
  put_bytes(put_bytes(Internals::resize(key, key_size), bytes_of(encoded)), bytes_of(checksum(bytes_of(encoded))));
  return key;
}

KeyFields decode_key(Bytes bytes) {
  std::string_view text{reinterpret_cast<const char*>(bytes.data()), bytes.size()};
  constexpr std::string_view padding{" \t\r\n\0", 5};
  text.remove_prefix(std::min(text.find_first_not_of(padding), text.size()));
  text.remove_suffix(text.size() - (text.find_last_not_of(padding) + 1));
  if (!text.starts_with("d7") && !text.starts_with("D7")) return decode_bytes(bytes);

  if (text.size() % 2 != 0 || text.size() > 2 * Key::max_size)
    refuse("the key is damaged: it has ", text.size(), " digits");
  if (const std::size_t at = text.find_first_not_of("0123456789abcdefABCDEF"); at != std::string_view::npos)
    refuse("the key is damaged: it is not hexadecimal near character ", at + 1);
  const std::string decoded = boost::algorithm::unhex(std::string{text});
  return decode_bytes(std::as_bytes(std::span{decoded}));
}

}  // namespace detail

std::string Key::text() const {
  return boost::algorithm::hex_lower(std::string{reinterpret_cast<const char*>(data()), size()});
}

}  // namespace weft
