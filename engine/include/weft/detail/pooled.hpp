// Recycled memory and shared ownership for the state behind handles. Not part of the API.
#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>

namespace weft::detail {

/// The free blocks of one small size that this thread holds, each pointing to the next.
struct PoolCache {
  static constexpr unsigned classes = 7;  // 64 bytes to 4 KiB.
  /// Blocks come in powers of two, from 64 bytes up.
  static constexpr unsigned class_of(std::size_t size) noexcept {
    return static_cast<unsigned>(std::bit_width((size - (size != 0 ? 1 : 0)) / 64));
  }

  void* first;
  std::size_t room;  ///< How many more it takes.
};
#ifndef __CUDACC__  // nvcc warns of it.
[[gnu::tls_model("initial-exec")]]
#endif
extern constinit thread_local std::array<PoolCache, PoolCache::classes> pool_caches;

[[gnu::noinline]] void* pool_allocate_slowly(std::size_t size);
[[gnu::noinline]] void pool_free_slowly(void* block, std::size_t size) noexcept;

/// Returns a block aligned to a cache line. Any thread may give it back, naming the same size.
[[gnu::always_inline]] inline void* pool_allocate(std::size_t size) {
  const unsigned size_class = PoolCache::class_of(size);
  if (size_class >= PoolCache::classes || pool_caches[size_class].first == nullptr) [[unlikely]]
    return pool_allocate_slowly(size);
  PoolCache& cache = pool_caches[size_class];
  void* block = cache.first;
  std::memcpy(static_cast<void*>(&cache.first), block, sizeof cache.first);
  ++cache.room;
  return block;
}

[[gnu::always_inline]] inline void pool_free(void* block, std::size_t size) noexcept {
  const unsigned size_class = PoolCache::class_of(size);
  if (size_class >= PoolCache::classes || pool_caches[size_class].room == 0) [[unlikely]]
    return pool_free_slowly(block, size);
  PoolCache& cache = pool_caches[size_class];
  std::memcpy(block, static_cast<const void*>(&cache.first), sizeof cache.first);
  cache.first = block;
  --cache.room;
}

/// Makes `new` and `delete` of a derived class use the pool.
struct Pooled {
  // NOLINTNEXTLINE(misc-new-delete-overloads)
  [[gnu::always_inline]] static void* operator new(std::size_t size) { return pool_allocate(size); }
  [[gnu::always_inline]] static void operator delete(void* block, std::size_t size) noexcept { pool_free(block, size); }
};

template <class T>
struct PoolAllocator {
  using value_type = T;
  PoolAllocator() = default;
  template <class U>
  PoolAllocator(const PoolAllocator<U>& /*other*/) noexcept {}
  // NOLINTBEGIN(bugprone-sizeof-expression): T may be a pointer.
  T* allocate(std::size_t count) { return static_cast<T*>(pool_allocate(count * sizeof(T))); }
  void deallocate(T* block, std::size_t count) noexcept { pool_free(static_cast<void*>(block), count * sizeof(T)); }
  // NOLINTEND(bugprone-sizeof-expression)
  friend bool operator==(PoolAllocator, PoolAllocator) noexcept { return true; }
};

/// The base of objects that are known by their address.
struct Immovable {
  Immovable() = default;
  Immovable(const Immovable&) = delete;
  Immovable& operator=(const Immovable&) = delete;
};

/// An object that lives as long as a `Ref` to it does.
class Counted : public Pooled, Immovable {
 public:
  virtual ~Counted() = default;
  // Relaxed: the caller already holds a reference, so there is nothing to publish.
  void add_ref() const noexcept { refs_.fetch_add(1, std::memory_order_relaxed); }
  void release() const noexcept {
    // Acquire-release: every holder's writes happen before the destructor.
    if (refs_.fetch_sub(1, std::memory_order_acq_rel) == 1) delete this;
  }

 private:
  mutable std::atomic<std::uint32_t> refs_{0};
};

/// A pointer that holds one reference, for any type with `add_ref` and `release`.
template <class T>
class Ref {
 public:
  Ref() = default;
  explicit Ref(T* object) noexcept : object_(object) {
    if (object_) object_->add_ref();
  }
  Ref(const Ref& other) noexcept : Ref(other.object_) {}
  Ref(Ref&& other) noexcept : object_(std::exchange(other.object_, nullptr)) {}
  Ref& operator=(Ref other) noexcept {
    std::swap(object_, other.object_);
    return *this;
  }
  ~Ref() {
    if (object_) object_->release();
  }

  /// Takes over a reference that the caller holds.
  static Ref adopt(T* object) noexcept {
    Ref ref;
    ref.object_ = object;
    return ref;
  }

  [[nodiscard]] T* get() const noexcept { return object_; }
  T* operator->() const noexcept { return object_; }
  T& operator*() const noexcept { return *object_; }
  explicit operator bool() const noexcept { return object_ != nullptr; }
  friend bool operator==(const Ref& left, const Ref& right) noexcept { return left.object_ == right.object_; }

 private:
  T* object_ = nullptr;
};

/// The library's way into the private parts of handles.
struct Internals;

}  // namespace weft::detail
