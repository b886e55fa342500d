// Finds the file and the offset behind an address, and gives ThreadSanitizer one token for each.
#include "engine/memory/race_hints.hpp"

#ifdef WEFT_THREAD_SANITIZER

#include <sanitizer/tsan_interface.h>

#include <boost/container_hash/hash.hpp>

#include <array>
#include <map>

// NOLINTBEGIN(readability-identifier-naming): the sanitizer's runtime defines these.
extern "C" {
void AnnotateIgnoreSyncBegin(const char* file, int line);
void AnnotateIgnoreSyncEnd(const char* file, int line);
void AnnotateIgnoreWritesBegin(const char* file, int line);
void AnnotateIgnoreWritesEnd(const char* file, int line);
}
// NOLINTEND(readability-identifier-naming)

namespace weft::detail {
namespace {

struct MappedFile {
  std::size_t size;
  ino_t file;
};

/// Holds the lock on the mapped files. The sanitizer must not see that lock, since it would order all threads.
class LockedFiles : Immovable {
 public:
  LockedFiles() noexcept {
    AnnotateIgnoreSyncBegin(__FILE__, __LINE__);
    AnnotateIgnoreWritesBegin(__FILE__, __LINE__);  // This covers reads too.
    // Spinning, because the sanitizer tracks a mutex's owner whatever it is told to ignore.
    while (is_locked.test_and_set(std::memory_order_acquire)) std::this_thread::yield();
    if (by_start == nullptr) by_start = new std::map<const std::byte*, MappedFile>;  // Outlives static mappings.
  }
  ~LockedFiles() {
    is_locked.clear(std::memory_order_release);
    AnnotateIgnoreWritesEnd(__FILE__, __LINE__);
    AnnotateIgnoreSyncEnd(__FILE__, __LINE__);
  }

  std::map<const std::byte*, MappedFile>* operator->() const noexcept { return by_start; }

 private:
  static inline std::atomic_flag is_locked;
  static inline std::map<const std::byte*, MappedFile>* by_start = nullptr;
};

/// The tokens are not the words themselves, since the sanitizer forgets an address when one end unmaps it.
void* token_for(const void* word) noexcept {
  static std::array<std::uint64_t, std::size_t{1} << 18U> tokens;
  const auto* address = static_cast<const std::byte*>(word);
  const LockedFiles files;
  if (auto mapping = files->upper_bound(address); mapping != files->begin()) {
    --mapping;
    if (const auto offset = static_cast<std::size_t>(address - mapping->first); offset < mapping->second.size)
      return &tokens[boost::hash_value(std::pair{mapping->second.file, offset}) % tokens.size()];
  }
  return const_cast<void*>(word);
}

}  // namespace

void hint_release(const void* word) noexcept { __tsan_release(token_for(word)); }
void hint_acquire(const void* word) noexcept { __tsan_acquire(token_for(word)); }
void hint_mapped(std::span<const std::byte> bytes, ino_t file) {
  LockedFiles{}->insert_or_assign(bytes.data(), MappedFile{bytes.size(), file});
}
void hint_unmapped(const std::byte* start) noexcept { LockedFiles{}->erase(start); }

}  // namespace weft::detail

#endif
