// Fuzzes keys: their bytes and their text, and what the key table makes of the handle inside.
#include <weft/result.hpp>

#include "engine/memory/key_table.hpp"
#include "fuzz/checksums.hpp"

namespace weft::fuzz {
namespace {

using namespace detail;

/// A table with an entry that lives, and one that has gone.
struct Table {
  Table() { keys.withdraw(gone); }

  std::array<std::byte, 64> memory{};
  KeyTable keys;
  Handle live = keys.expose({.data = memory.data(), .size = memory.size(), .access = Access::read});
  Handle gone = keys.expose({.data = memory.data(), .size = memory.size(), .access = Access::read_write});
};

void try_key(Bytes bytes) {
  const Result<KeyFields> fields = attempt([&] { return decode_key(bytes); });
  if (!fields) return require(fields.error() == Errc::invalid_key, "a bad key fails with invalid_key");

  const Key key = encode_key(*fields);
  const std::string text = key.text();
  require(encode_key(decode_key(key)).text() == text, "a key's bytes give the key back");
  require(encode_key(decode_key(std::as_bytes(std::span{text}))).text() == text, "a key's text gives the key back");
  require(fields->access <= Access::read_write && static_cast<std::size_t>(fields->location.kind) < memory_kinds &&
              fields->misalignment < 8,
          "a key's fields are in range");

  static Table table;
  // The secret is new in each run, so the input says how far off it is.
  Handle handle = fields->handle;
  handle.secret ^= table.live.secret;
  const KeyTable::Pin pin{table.keys, handle, fields->access};
  require(static_cast<bool>(pin) == (handle == table.live && allows(Access::read, fields->access)),
          "only the very handle opens an entry, and only with its rights");
  require(table.keys.public_table().is_live(handle.id()) == (handle.id() == table.live.id()),
          "peers see only the live entry as live");
}

}  // namespace

void try_input(Bytes input) {
  try_key(input);
  // Again with the checksum mended, as anyone can.
  std::vector<std::byte> mended{input.begin(), input.end()};
  mend_checksum(mended);
  try_key(mended);
}

std::vector<std::string> seeds() {
  std::vector<std::string> keys;
  for (const MemoryKind kind : {MemoryKind::heap, MemoryKind::shared, MemoryKind::cuda}) {
    const Key key = encode_key({.context = {1, 2},
                                .handle = {.slot = kind == MemoryKind::shared ? 1U : 0U, .generation = 1},
                                .size = 64,
                                .access = Access::read,
                                .location = {.kind = kind},
                                .is_grant = kind == MemoryKind::cuda});
    keys.push_back(text_of(key));
    keys.push_back(" " + key.text() + "\r\n");
  }
  return keys;
}

}  // namespace weft::fuzz
