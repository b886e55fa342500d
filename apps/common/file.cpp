// The loops round short reads and writes, and the wording of errors.
#include "common/file.hpp"

#include <cerrno>
#include <system_error>

namespace weft::apps {
namespace {

template <class Byte, class Call>
ssize_t move_all(Call call, int file, std::span<Byte> bytes, std::uint64_t offset) {
  std::size_t done = 0;
  while (done < bytes.size()) {
    const ssize_t moved = call(file, &bytes[done], bytes.size() - done, static_cast<off_t>(offset + done));
    if (moved == 0) break;
    if (moved < 0 && errno != EINTR) return -1;
    if (moved > 0) done += static_cast<std::size_t>(moved);
  }
  return static_cast<ssize_t>(done);
}

}  // namespace

std::string printable(std::string_view text) {
  constexpr std::string_view digits = "0123456789abcdef";
  std::string shown;
  for (const char letter : text) {
    const auto code = static_cast<unsigned char>(letter);
    if (code < ' ' || code == 0x7f) {
      shown += {'\\', 'x', digits[code / 16], digits[code % 16]};
    } else {
      shown += letter;
    }
  }
  return shown;
}

std::string in_quotes(std::string_view name) { return '\'' + printable(name) + '\''; }

void throw_errno(std::string_view doing, std::string_view name) {
  const int error = errno;
  throw std::system_error{error, std::generic_category(), "cannot " + std::string{doing} + ' ' + in_quotes(name)};
}

ssize_t read_at(int file, std::span<std::byte> bytes, std::uint64_t offset) {
  return move_all(pread, file, bytes, offset);
}

ssize_t write_at(int file, std::span<const std::byte> bytes, std::uint64_t offset) {
  const ssize_t written = move_all(pwrite, file, bytes, offset);
  if (written < 0 || std::cmp_equal(written, bytes.size())) return written;
  errno = ENOSPC;
  return -1;
}

}  // namespace weft::apps
