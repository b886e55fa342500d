// The root object: settings, memory and keys.
#pragma once

#include <weft/buffer.hpp>
#include <weft/metadata.hpp>
#include <weft/page_table.hpp>
#include <weft/settings.hpp>

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace weft {
namespace detail {
class ContextCore;
}

/// Such as "0.1.0".
std::string_view version() noexcept;

/// One kind of lane, as `weft info` describes it.
struct TransportInfo {
  std::string name;
  bool usable = false;
  std::vector<std::string> details;  ///< Lines for people: what it can do here, its rails, or why it is not usable.
};

/// Owns the settings, and the keys that all its workers serve. Copies share one context.
///
/// Threading: any thread may call. Workers and regions keep what they need of it, so it may be destroyed first.
/// Errors:    each function throws `weft::Exception`; `weft::attempt` turns that into a `Result`.
class Context {
 public:
  explicit Context(const Settings& settings = {});

  /// Zeroed, page-aligned memory that peers on this host can map: the fastest kind. It holds one file descriptor,
  /// so allocate pools and slice them. `access` is what its key allows.
  [[nodiscard]] Region allocate(std::size_t size, Access access = Access::read_write) const;

  /// Makes the caller's memory a region, on the host or on a GPU.
  /// Keep it alive until the region is destroyed and its operations are done. Read-only pages get no write access.
  [[nodiscard]] Region register_memory(MutableBuffer memory, Access access = Access::read_write) const;
  /// Memory that must not be written, by peers or by local reads into it.
  [[nodiscard]] Region register_read_only(ConstBuffer memory) const;

  /// Opens a key from `Region::key` or `Grant::key`, as bytes or as text. Needs no connection.
  [[nodiscard]] RemoteRegion import_key(ConstBuffer key) const;
  /// Opens a blob from `Worker::metadata`. Needs no connection. One that is damaged gives `Errc::invalid_key`.
  [[nodiscard]] Metadata import_metadata(ConstBuffer blob) const;
  /// Opens a key from `PageTable::key` or `PageGrant::key`. Needs no connection.
  [[nodiscard]] RemotePageTable import_table(ConstBuffer key) const;

  [[nodiscard]] std::vector<SettingInfo> settings() const;
  [[nodiscard]] std::vector<TransportInfo> transports() const;

  /// Gives the log lines of this context's workers to `callback` in place of standard error, up to `WEFT_LOG`'s level.
  /// An empty one goes back to standard error.
  ///
  /// Threading: it gets one line at a time, on a thread that has just left a worker, so it may call Weft. What it
  ///            throws is dropped. On return the old one is no longer running, unless this is called from a handler,
  ///            a continuation or the callback itself.
  /// Ownership: the context and its workers keep it, so it must not own them. The text lasts only for the call.
  void on_log(std::function<void(LogLevel, std::string_view)> callback) const;

 private:
  friend detail::Internals;
  std::shared_ptr<detail::ContextCore> core_;
};

}  // namespace weft
