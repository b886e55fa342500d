// A table's key is a mark with a version, then numbers and counted strings, then a checksum over all of that.
// An import describes the table again from those numbers, so it passes the same checks as one that a caller describes.
#include "engine/pages/table_state.hpp"

#include <algorithm>

#include "engine/support/text.hpp"

namespace weft::detail {
namespace {

constexpr std::array<std::uint8_t, 3> table_mark{0xd7, 'W', 'T'};
constexpr std::uint8_t table_format = 1;

/// An import takes up to 48 bytes for two of the key's, so its lists have limits of their own.
struct KeyLimit {
  std::uint64_t most;
  const char* unit;

  void check(std::uint64_t count) const {
    if (count > most)
      make_error(Errc::limit_exceeded, "the table's key has ", count, " ", unit, ", and the limit is ", most).raise();
  }
};
constexpr KeyLimit key_bytes{64 * mib, "bytes"};
constexpr KeyLimit key_dimensions{Choices::capacity - 1, "dimensions"};
constexpr KeyLimit key_runs{std::uint64_t{1} << 22U, "tensors or runs"};
constexpr KeyLimit key_indices{std::uint64_t{1} << 24U, "granted indices in one list"};

/// Numbers take seven bits to the byte, lowest first, so that a grant of thousands of blocks fits in a note.
class TableWriter {
 public:
  void number(std::uint64_t value) {
    for (; value >= 128; value >>= 7U) bytes.push_back(static_cast<std::byte>(value | 128U));
    bytes.push_back(static_cast<std::byte>(value));
  }
  void numbers(const auto& values) {
    key_indices.check(values.size());
    number(values.size());
    for (const std::uint64_t value : values) number(value);
  }
  void plain(Bytes part) { bytes.insert(bytes.end(), part.begin(), part.end()); }
  void string(Bytes part) {
    number(part.size());
    plain(part);
  }

  std::vector<std::byte> bytes;
};

class TableReader {
 public:
  explicit TableReader(Bytes bytes) noexcept : rest_(bytes) {}

  std::uint64_t number(std::uint64_t below = UINT64_MAX) {
    std::uint64_t value = 0;
    std::uint8_t part = 128;
    for (unsigned shift = 0; part >= 128; shift += 7) {
      expect(shift < 64 && take_front(rest_, part));
      value |= std::uint64_t{part & 127U} << shift;
    }
    expect(value < below);
    return value;
  }
  /// Each item takes a byte at least, so a count can't ask for more memory than the key's length justifies.
  std::size_t count(const KeyLimit& limit = {UINT64_MAX, ""}) {
    const std::uint64_t count = number();
    limit.check(count);
    expect(count <= rest_.size());
    return count;
  }
  template <class Number>
  std::vector<Number> numbers(std::uint64_t below) {
    std::vector<Number> values(count(key_indices));
    for (Number& value : values) value = static_cast<Number>(number(below));
    return values;
  }
  Bytes string() {
    const std::size_t size = count();
    return std::exchange(rest_, rest_.subspan(size)).first(size);
  }
  void end() const { expect(rest_.empty()); }

  static void expect(bool holds) {
    if (!holds) Error{Errc::invalid_key, "its parts do not fit together"}.raise();
  }

 private:
  Bytes rest_;
};

std::shared_ptr<TableState> read_table(TableReader reader) {
  std::vector<TableState::Memory> regions;
  for (std::size_t left = reader.count(); left != 0; --left) {
    const KeyFields key = decode_key(reader.string());
    regions.push_back({Ref<Counted>{new RemoteState{key}}, key.size, key.location});
  }
  auto table = std::make_shared<TableState>();
  if (const std::uint64_t page_size = reader.number(); page_size != 0) {
    std::vector<TableState::Axis> axes(reader.count(key_dimensions));
    for (TableState::Axis& axis : axes) {
      const Bytes name = reader.string();
      axis.name.assign(reinterpret_cast<const char*>(name.data()), name.size());
      axis.size = reader.number();
      axis.stride = reader.number();
      axis.granted = reader.numbers<std::uint32_t>(INT32_MAX);
      TableReader::expect(axis.granted.empty() || axis.granted.size() == axis.size);
    }
    table->set_shape(std::move(axes), page_size);
  }
  for (std::size_t left = reader.count(key_runs); left != 0; --left) {
    const TableState::Memory& memory = regions[reader.number(regions.size())];
    const std::uint64_t offset = reader.number();
    const std::uint64_t room = memory.size - std::min(offset, memory.size);
    if (table->has_shape()) {
      table->add_tensor(memory, offset, room);
    } else {
      table->add_run(memory, offset, room,
                     {.page_size = reader.number(), .stride = reader.number(), .count = reader.number()});
    }
  }
  if (!table->has_shape()) table->granted_pages = reader.numbers<std::uint64_t>(table->pages);
  reader.end();
  return table;
}

template <class... Parts>
[[noreturn]] void refuse_import(const Parts&... parts) {
  make_error(Errc::invalid_key, "import_table: ", parts..., ". Pass exactly the key of a page table or a page grant.")
      .raise();
}

}  // namespace

std::vector<std::byte> encode_table(const TableState& table, std::span<const Key> keys) {
  TableWriter writer;
  writer.plain(bytes_of(table_mark));
  writer.plain(bytes_of(table_format));
  writer.number(keys.size());
  for (const Key& key : keys) writer.string({key.data(), key.size()});
  writer.number(table.page_size);
  if (table.has_shape()) writer.number(table.axes.size());
  for (const TableState::Axis& axis : table.axes) {
    writer.string(std::as_bytes(std::span{axis.name}));
    writer.number(axis.size);
    writer.number(axis.stride);
    writer.numbers(axis.granted);
  }
  key_runs.check(table.runs.size());
  writer.number(table.runs.size());
  for (const TableState::Run& run : table.runs) {
    writer.number(run.region);
    writer.number(run.offset);
    if (table.has_shape()) continue;
    for (const std::uint64_t value : {run.page_size, run.stride, run.count}) writer.number(value);
  }
  if (!table.has_shape()) writer.numbers(table.granted_pages);
  writer.plain(bytes_of(checksum(writer.bytes)));
  key_bytes.check(writer.bytes.size());
  return std::move(writer.bytes);
}

RemotePageTable import_table(Bytes bytes) {
  constexpr std::size_t head = table_mark.size() + 1, tail = sizeof(std::uint32_t);
  key_bytes.check(bytes.size());
  if (bytes.size() < head + tail || !std::ranges::equal(bytes.first(table_mark.size()), bytes_of(table_mark)))
    refuse_import("these ", bytes.size(),
                  " bytes do not begin like a table's key, so they are damaged or something else");
  if (const auto format = static_cast<unsigned>(bytes[table_mark.size()]); format != table_format)
    refuse_import("the key has format ", format, ", so it is damaged or from a later Weft");
  const Bytes summed = bytes.first(bytes.size() - tail);
  if (!std::ranges::equal(bytes.last(tail), bytes_of(checksum(summed))))
    refuse_import("the key is damaged or cut short: its checksum does not match");
  Result<std::shared_ptr<TableState>> state = attempt([&] { return read_table(TableReader{summed.subspan(head)}); });
  if (state.error() == Errc::limit_exceeded || state.error() == Errc::out_of_resources)
    make_error(code_of(state.failure()), "import_table: ", state.message()).raise();
  if (!state) refuse_import("the key is malformed: ", state.message());
  RemotePageTable table;
  Internals::state(table) = std::move(*state);
  return table;
}

}  // namespace weft::detail
