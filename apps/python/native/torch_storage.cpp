// Taking the ownership of a storage's bytes, and giving it back.
#include "torch_storage.hpp"

#include <weft/result.hpp>

#include <map>
#include <optional>
#include <string>

namespace weft::python {
namespace {

/// The front of PyTorch's `c10::DataPtr`, which frees its bytes by `deleter(context)` unless `context` is null.
/// `_tensors.data_pointer_offset` has checked this layout against the PyTorch that is loaded.
struct DataPointer {
  void* data;
  void (*deleter)(void*);
  void* context;
};

void free_nothing(void* /*context*/) {}

/// Null for a PyTorch whose storages are laid out in another way.
DataPointer* data_pointer_of(nb::handle storage) {
  static constinit FromPackage find_offset{"weft._tensors", "data_pointer_offset"};
  static constinit std::optional<std::size_t> offset;
  static constinit Name implementation{"_cdata"};
  if (!offset) offset = nb::cast<std::size_t>(find_offset());
  if (*offset == 0) return nullptr;
  // NOLINTNEXTLINE(performance-no-int-to-ptr): Python knows the C++ object as a number.
  return reinterpret_cast<DataPointer*>(nb::cast<std::uintptr_t>(implementation.of(storage)) + *offset);
}

class StorageHold;
/// All users of one storage's bytes share a hold. After a resize, one storage has a hold for each of its addresses.
using StorageHolds = std::map<std::pair<const DataPointer*, const void*>, std::weak_ptr<const StorageHold>>;

StorageHolds& storage_holds() {
  static auto* const holds = new StorageHolds;  // A hold may outlive the statics.
  return *holds;
}

class StorageHold {
 public:
  StorageHold(nb::object storage, DataPointer& pointer) noexcept
      : storage_(std::move(storage)), pointer_(pointer), owned_(pointer) {
    // Each allocator still has to recognise its memory. The GPU's does that by the deleter, in `record_stream`, and
    // the one for pinned memory by the context.
    if (is_plain()) {
      pointer.context = nullptr;
    } else {
      pointer.deleter = free_nothing;
    }
  }
  StorageHold(const StorageHold&) = delete;
  StorageHold& operator=(const StorageHold&) = delete;

  ~StorageHold() {
    storage_holds().erase({&pointer_, owned_.data});
    if (pointer_.data != owned_.data) {
      owned_.deleter(owned_.context);
    } else if (is_plain() && pointer_.context == nullptr) {
      pointer_.context = owned_.context;
    } else if (!is_plain() && pointer_.deleter == free_nothing) {
      pointer_.deleter = owned_.deleter;
    } else {
      free_with_storage();
    }
  }

 private:
  [[nodiscard]] bool is_plain() const noexcept { return owned_.context == owned_.data; }

  /// The storage has the same bytes under a new pointer, as after it was shared with another process by CUDA IPC.
  /// PyTorch keeps a storage's attributes for as long as the storage. If this fails, the bytes are never freed.
  void free_with_storage() const noexcept {
    const nb::error_scope earlier_exception;
    static_cast<void>(attempt([&] {
      DataPointer* const owned = std::make_unique<DataPointer>().release();
      const nb::capsule owner{owned, [](void* kept) noexcept {
                                const std::unique_ptr<DataPointer> pointer{static_cast<DataPointer*>(kept)};
                                if (pointer->context != nullptr) pointer->deleter(pointer->context);
                              }};
      nb::setattr(storage_, ("_weft_owner_" + std::to_string(reinterpret_cast<std::uintptr_t>(owned))).c_str(), owner);
      *owned = owned_;
    }));
  }

  nb::object storage_;
  DataPointer& pointer_;
  DataPointer owned_;
};

}  // namespace

std::shared_ptr<const void> hold_torch_storage(nb::object storage, bool is_on_gpu) {
  static constinit Name is_shared{"is_shared"};
  DataPointer* const pointer = data_pointer_of(storage);
  const auto storage_alone = [&] { return std::make_shared<const nb::object>(std::move(storage)); };
  if (pointer == nullptr) return storage_alone();
  // PyTorch knows shared memory by its deleter, and `export_torch` has fixed its size. This may let other threads run.
  if (!is_on_gpu && pointer->context != nullptr && pointer->context != pointer->data &&
      is_shared.of(storage)().ptr() == Py_True)
    return storage_alone();

  const StorageHolds::key_type key{pointer, pointer->data};
  if (const auto known = storage_holds().find(key); known != storage_holds().end()) return known->second.lock();
  if (pointer->context == nullptr) return storage_alone();  // It does not own its bytes.
  const auto hold = std::make_shared<const StorageHold>(std::move(storage), *pointer);
  storage_holds().emplace(key, hold);
  return hold;
}

}  // namespace weft::python
