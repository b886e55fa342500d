// The reading end of one worker's channels on one GPU. It makes no CUDA call after it has been set up.
#pragma once

#include <weft/device/queue.hpp>

#include "device/actor/list_state.hpp"
#include "engine/settings/config.hpp"

namespace weft::detail::cuda {

class ChannelSet : Immovable {
 public:
  /// A position in each channel.
  using Positions = std::vector<std::uint64_t>;

  /// Throws. `state()` has to be zeroed before a kernel gets the handle.
  ChannelSet(Device& device, const Config& config);

  [[nodiscard]] const device::detail::Channels& handle() const noexcept { return handle_; }
  [[nodiscard]] const KernelMemory& state() const noexcept { return state_; }

  /// Moves records into their batchers. Says whether there were any.
  bool drain(const ListTable& lists);
  /// Tells kernels how far their records are done.
  void report();

  /// The end of all that has been published, gaps or not.
  [[nodiscard]] Positions positions() const;
  [[nodiscard]] bool is_done(const Positions& positions) const noexcept;

  /// Whether a kernel has given up on a full queue.
  [[nodiscard]] bool is_broken() const noexcept;
  [[nodiscard]] bool is_closed() const noexcept { return is_closed_; }
  void close() noexcept;

 private:
  /// A batch that holds records of the channel.
  struct BatchRef {
    PostBatcher* batcher;
    std::uint64_t batch;
    std::uint64_t first_position;
    std::uint32_t last_addition;
  };
  struct Channel {
    device::detail::Queue queue;
    std::uint64_t consumed = 0;
    std::uint64_t done = 0;
    std::uint64_t losses = 0;
    bool has_new_loss = false;
    PoolVector<BatchRef> batches{};
  };

  static bool drain(Channel& channel, const ListTable& lists);
  /// False if the record has to wait.
  static bool take(Channel& channel, const ListState::Target& target, std::uint64_t offset, Bytes payload,
                   std::uint64_t stamp);
  static void tell(Channel& channel, std::uint64_t flags) noexcept;
  /// Null if the record has to wait.
  static BatchRef* batch_ref_in(Channel& channel, PostBatcher& batcher);

  KernelMemory state_;
  KernelMemory queues_;
  device::detail::Channels handle_;
  std::vector<Channel> channels_;
  bool is_closed_ = false;
};

}  // namespace weft::detail::cuda
