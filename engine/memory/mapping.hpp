// Memory files and their mappings.
#pragma once

#include <memory>

#include "engine/support/system.hpp"

namespace weft::detail {

/// Owns a mapping. The functions that make one throw `Errc::out_of_resources`.
class Mapping {
 public:
  enum class Rights : std::uint8_t { read, read_write };

  Mapping() = default;

  /// Private zeroed memory, which costs nothing until it is touched.
  static Mapping anonymous(std::size_t size);
  /// A memory file's first `most` bytes. Refuses one that could shrink, because touching its lost end would raise
  /// SIGBUS.
  static Mapping of_file(int fd, Rights rights, std::size_t most = SIZE_MAX);
  /// A further mapping of the same file, of another size. Empty if that fails.
  [[nodiscard]] Mapping again(std::size_t size) const noexcept;

  /// Faults every page in now, so that the first transfer runs at full speed.
  void populate() const noexcept;

  [[nodiscard]] std::byte* data() const noexcept { return data_.get(); }
  [[nodiscard]] std::size_t size() const noexcept { return data_ ? data_.get_deleter().size : 0; }
  explicit operator bool() const noexcept { return data_ != nullptr; }

 private:
  struct Unmap {
    void operator()(std::byte* data) const noexcept;
    std::size_t size;
  };
  Mapping(std::byte* data, std::size_t size) noexcept : data_(data, Unmap{size}) {}

  std::unique_ptr<std::byte, Unmap> data_;
};

/// A memory file of at least `size` bytes, sealed at that size. Its pages come when first touched.
Fd make_memory_file(const char* name, std::size_t size);
/// Gives a mapped file all its pages, huge ones where the kernel will, so that lack of memory is an error now.
void reserve_pages(int fd, const Mapping& mapping);
/// Frees a file's pages, even while others still map it.
void discard_pages(int fd, std::size_t size) noexcept;
/// The same for the pages that lie wholly within these bytes of a writable mapping. They come back zeroed.
void discard_whole_pages(std::span<std::byte> bytes) noexcept;
/// Lets nobody map the file for writing from now on. It may replace the descriptor.
void forbid_new_writers(Fd& file);

}  // namespace weft::detail
