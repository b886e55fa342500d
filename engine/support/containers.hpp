// Containers that make no heap allocation in steady state.
#pragma once

#include <weft/detail/pooled.hpp>

#include <boost/intrusive/list.hpp>
#include <cstring>
#include <span>
#include <vector>

namespace weft::detail {

using Bytes = std::span<const std::byte>;

template <class T>
using PoolVector = std::vector<T, PoolAllocator<T>>;

/// A base that lets an object sit in one `List` with the same tag. Destroying the object takes it out.
template <class Tag>
using Link = boost::intrusive::list_base_hook<boost::intrusive::tag<Tag>,
                                              boost::intrusive::link_mode<boost::intrusive::auto_unlink>>;

template <class T, class Tag = T>
using List =
    boost::intrusive::list<T, boost::intrusive::base_hook<Link<Tag>>, boost::intrusive::constant_time_size<false>>;

/// One test, where `empty` makes two.
template <class T, class... Options>
bool is_empty(const boost::intrusive::list<T, Options...>& list) noexcept {
  return list.begin() == list.end();
}

template <class T, class... Options>
T* pop_front(boost::intrusive::list<T, Options...>& list) noexcept {
  if (is_empty(list)) return nullptr;
  T* first = &list.front();
  list.pop_front();
  return first;
}

/// `memcpy` that accepts a null pointer with a size of zero.
inline void copy_bytes(void* to, const void* from, std::size_t size) noexcept {
  if (size != 0) std::memcpy(to, from, size);
}

template <class T>
Bytes bytes_of(const T& value) noexcept {
  static_assert(std::is_trivially_copyable_v<T>);
  return {reinterpret_cast<const std::byte*>(&value), sizeof value};
}

/// Takes a `T` off the front of `bytes`, or returns false if they are too few.
template <class T>
[[nodiscard]] bool take_front(Bytes& bytes, T& value) noexcept {
  static_assert(std::is_trivially_copyable_v<T>);
  if (bytes.size() < sizeof value) return false;
  std::memcpy(&value, bytes.data(), sizeof value);
  bytes = bytes.subspan(sizeof value);
  return true;
}

/// Writes `bytes` at `to`, and returns where they end.
inline std::byte* put_bytes(std::byte* to, Bytes bytes) noexcept {
  copy_bytes(to, bytes.data(), bytes.size());
  return to + bytes.size();
}

/// Uninitialised bytes from the pool.
class Block {
 public:
  Block() = default;
  explicit Block(std::size_t size)
      : data_(size == 0 ? nullptr : static_cast<std::byte*>(pool_allocate(size))), size_(size) {}
  explicit Block(Bytes content) : Block(content.size()) { put_bytes(data_, content); }
  Block(Block&& other) noexcept : data_(std::exchange(other.data_, nullptr)), size_(std::exchange(other.size_, 0)) {}
  Block& operator=(Block other) noexcept {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
    return *this;
  }
  ~Block() {
    if (data_ != nullptr) pool_free(data_, size_);
  }

  [[nodiscard]] std::byte* data() const noexcept { return data_; }
  [[nodiscard]] std::size_t size() const noexcept { return size_; }
  [[nodiscard]] std::span<std::byte> bytes() const noexcept { return {data_, size_}; }

 private:
  std::byte* data_ = nullptr;
  std::size_t size_ = 0;
};

/// Gives objects numbers that can cross the wire. A number whose object has left finds nothing.
template <class T>
class IdTable {
 public:
  /// Never 0.
  std::uint64_t add(T& object) {
    if (free_ == slots_.size()) slots_.push_back({nullptr, 0, free_ + 1});
    const std::uint32_t index = std::exchange(free_, slots_[free_].next_free);
    Slot& slot = slots_[index];
    slot.object = &object;
    ++size_;
    return (std::uint64_t{++slot.generation} << 32U) | (index + 1);
  }
  [[nodiscard]] T* find(std::uint64_t id) const noexcept {
    const std::uint32_t index = index_of(id);
    return index < slots_.size() && slots_[index].generation == id >> 32U ? slots_[index].object : nullptr;
  }
  void remove(std::uint64_t id) noexcept {
    Slot& slot = slots_[index_of(id)];
    slot.object = nullptr;
    slot.next_free = std::exchange(free_, index_of(id));
    --size_;
  }
  [[nodiscard]] bool empty() const noexcept { return size_ == 0; }

  /// `visit` may add and remove objects.
  template <class Visit>
  void for_each(Visit visit) {
    for (std::size_t index = 0; index < slots_.size(); ++index) {  // NOLINT(modernize-loop-convert)
      if (T* object = slots_[index].object) visit(*object);
    }
  }

 private:
  struct Slot {
    T* object;
    std::uint32_t generation;
    std::uint32_t next_free;
  };
  static std::uint32_t index_of(std::uint64_t id) noexcept { return static_cast<std::uint32_t>(id) - 1; }

  PoolVector<Slot> slots_;
  std::uint32_t free_ = 0;
  std::uint32_t size_ = 0;
};

}  // namespace weft::detail
