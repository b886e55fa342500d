// Recycled memory and shared ownership for the state behind handles. Not part of the API.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <utility>

namespace weft::detail {

/// Returns a block aligned to a cache line. Any thread may give it back, naming the same size.
void* pool_allocate(std::size_t size);
void pool_free(void* block, std::size_t size) noexcept;

/// Makes `new` and `delete` of a derived class use the pool.
struct Pooled {
  static void* operator new(std::size_t size) { return pool_allocate(size); }  // NOLINT(misc-new-delete-overloads)
  static void operator delete(void* block, std::size_t size) noexcept { pool_free(block, size); }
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

 private:
  T* object_ = nullptr;
};

/// The library's way into the private parts of handles.
struct Internals;

}  // namespace weft::detail
