// One open RDMA device with its protection domain, shared by a context's workers and regions. Any thread may call.
#pragma once

#include <map>
#include <mutex>

#include "transports/verbs/windows.hpp"

namespace weft::detail::verbs {

/// A queue pair's `qp_context`: what asynchronous events have said of it.
struct QpAsyncState {
  std::atomic<bool> has_failed{false};
  std::atomic<bool> is_drained{false};  ///< It will take nothing more from the shared receive queue.
};

/// Memory that a card can reach, at addresses of the registration's own.
struct Registration {
  Owned<ibv_mr> region;
  std::uint64_t shift = 0;

  [[nodiscard]] std::uint64_t address_of(const std::byte* data) const noexcept {
    return reinterpret_cast<std::uintptr_t>(data) + shift;
  }
  [[nodiscard]] ibv_sge piece(const std::byte* data, std::uint64_t size) const noexcept {
    return {address_of(data), static_cast<std::uint32_t>(size), region->lkey};
  }
};

class Card : public std::enable_shared_from_this<Card>, Immovable {
 public:
  /// Throws if the device cannot be opened, or has no RC queue pairs.
  explicit Card(ibv_device* device);

  [[nodiscard]] ibv_context* context() const noexcept { return context_.get(); }
  [[nodiscard]] ibv_pd* domain() const noexcept { return domain_.get(); }
  [[nodiscard]] const ibv_device_attr& limits() const noexcept { return limits_; }
  [[nodiscard]] bool has_atomics() const noexcept { return limits_.atomic_cap != IBV_ATOMIC_NONE; }
  /// For the reads and atomics that flush writes: a word that any peer may use, and the one where this side's land.
  /// A card applies the atomics on one word in turn, so queue pairs get different ones.
  [[nodiscard]] ibv_sge flush_source(std::uint32_t queue_pair) const noexcept {
    return {flush_source_.address_of(flush_page_.data() + queue_pair * cache_line % flush_bytes), 1,
            flush_source_.region->rkey};
  }
  [[nodiscard]] ibv_sge flush_landing() const noexcept {
    return flush_landing_.piece(flush_page_.data() + flush_bytes, 1);
  }
  /// A page at address 0 whose bytes mean nothing. The packets that prove a path begin and end there, on both sides.
  [[nodiscard]] const Registration& proof_page() const noexcept { return proof_page_; }
  [[nodiscard]] WindowPool& windows() noexcept { return *windows_; }

  /// `size` must not exceed the card's largest registration. One with rights for peers gets a secret address. Throws if
  /// the card refuses.
  [[nodiscard]] Registration register_memory(std::byte* data, std::size_t size, unsigned access,
                                             const GpuAllocation* gpu = nullptr);
  /// Has a card with on-demand paging map these bytes of host memory, and gives its one registration of the whole
  /// address space. That pins nothing, follows every `munmap`, and gives peers no rights. Null if they must be copied.
  [[nodiscard]] const Registration* page_in(std::byte* data, std::uint64_t size, bool is_written);
  /// Held while a region or a key gets its attachment, so that two workers do not both register it.
  std::mutex registering;

  /// Takes and acknowledges the asynchronous events, and signals every listener's eventfd if one matters to them.
  void read_events();
  void add_listener(int wakeup);
  void remove_listener(int wakeup);
  /// Counts the events of the ports and of the whole device, so that a lane can skip the slow query of an unchanged
  /// port.
  [[nodiscard]] std::uint64_t port_events() const noexcept { return port_events_; }
  /// Whether this process is a forked child of the one that opened it, whose objects it must leave alone.
  [[nodiscard]] bool is_inherited() const noexcept;
  [[nodiscard]] bool is_dead() const noexcept { return is_dead_; }

 private:
  static constexpr std::size_t flush_bytes = 62 * cache_line;
  enum class GpuWay : std::uint8_t { undecided, own_function, data_direct };

  void register_proof_page();
  void register_address_space();
  /// False if the memory is to be registered in the usual way. Throws if it can be in neither.
  bool register_directly(Registration& made, std::byte* data, std::size_t size, unsigned access,
                         const GpuAllocation& gpu);
  bool note(const ibv_async_event& event);

  unsigned forks_;
  Owned<ibv_context> context_;
  Owned<ibv_pd> domain_;
  ibv_device_attr limits_{};
  unsigned forced_access_ = 0;  // What every registration has to ask for.
  bool has_data_direct_ = false;
  std::array<std::atomic<GpuWay>, UINT8_MAX + 1> gpu_ways_{};
  Mapping proof_memory_;
  Registration proof_page_;
  Mapping flush_page_;
  Registration flush_source_;
  Registration flush_landing_;
  std::once_flag has_tried_paging_;
  Registration address_space_;
  std::optional<WindowPool> windows_;

  std::mutex listeners_mutex_;
  std::vector<int> wakeups_;
  std::atomic<std::uint64_t> port_events_{0};
  std::atomic<bool> is_dead_{false};
};

/// The devices of one context, which are opened when first needed.
class CardRegistry : Immovable {
 public:
  static bool has_devices();
  /// Lists the ports, and opens the devices that are not open yet. One that cannot be opened shows as a port with a
  /// problem.
  std::vector<PortDescription> ports(const Config& config);
  /// The card of a port that `ports` has listed without a problem.
  std::shared_ptr<Card> of(const PortDescription& port);
  /// Two cards' atomics do not exclude each other, so only the first to ask may apply any.
  bool may_apply_atomics(const Card& card) noexcept;

 private:
  std::mutex mutex_;
  std::map<std::string, std::shared_ptr<Card>> open_;
  std::atomic<const Card*> applier_{nullptr};
};

}  // namespace weft::detail::verbs
