// Files by descriptor, and errors that name the file.
#pragma once

#include <sys/types.h>
#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <utility>

namespace weft::apps {

class File {
 public:
  explicit File(int descriptor = -1) : descriptor_(descriptor) {}
  File(File&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}
  File& operator=(File&& other) noexcept {
    std::swap(descriptor_, other.descriptor_);
    return *this;
  }
  ~File() {
    if (descriptor_ >= 0) close(descriptor_);
  }

  explicit operator bool() const { return descriptor_ >= 0; }
  int operator*() const { return descriptor_; }

 private:
  int descriptor_;
};

/// With control characters as `\x0a`, so that a name or a peer's words can neither break a line nor steer a terminal.
std::string printable(std::string_view text);
std::string in_quotes(std::string_view name);

/// Throws "cannot DOING 'NAME': " and what `errno` says.
[[noreturn]] void throw_errno(std::string_view doing, std::string_view name);

/// Passes on the result of a system call, unless it is a failure.
template <class Number>
Number checked(Number result, std::string_view doing, std::string_view name) {
  if (result < 0) throw_errno(doing, name);
  return result;
}

/// As `pread` and `pwrite`, but only the end of the file or an error stops them short.
ssize_t read_at(int file, std::span<std::byte> bytes, std::uint64_t offset);
ssize_t write_at(int file, std::span<const std::byte> bytes, std::uint64_t offset);

}  // namespace weft::apps
