// One side of a connection with no worker, socket or thread behind it. A test plays the peer, the lane and the clock:
// it calls a protocol's handlers one by one, and looks at the frames, chunks and futures that result.
#pragma once

#include <weft/endpoint.hpp>

#include "actors/message/inbox.hpp"
#include "actors/rma/memory_server.hpp"
#include "actors/rma/put_read.hpp"
#include "actors/rma/rma_initiator.hpp"
#include "protocols/fake_gpu.hpp"
#include "protocols/recording_lane.hpp"

namespace weft::detail {

class RecordingPeer final : public PeerServices {
 public:
  RecordingPeer(Setup setup, Lifecycle::Owner& owner, GpuQueue& queue)
      : PeerServices(std::move(setup), owner), gpu_(queue) {}
  using PeerServices::lifecycle;

  [[nodiscard]] GpuQueue& gpu() const noexcept override { return gpu_; }
  [[nodiscard]] const CompletionBoard& gpu_board() const noexcept override {
    static const CompletionBoard board{};
    return board;
  }
  void track_kernel_posts() override { ++kernel_post_checks; }

  int kernel_post_checks = 0;
  bool has_handles = false;

 private:
  void on_first_handle() noexcept override { has_handles = true; }
  void on_last_handle() noexcept override { has_handles = false; }

  GpuQueue& gpu_;
};

/// Each test ends with the loss of the peer, after which the protocols must have let go of everything.
class ProtocolTest : public testing::Test, Lifecycle::Owner {
 protected:
  static constexpr std::size_t chunk_size = RecordingLane::chunk_size;
  static constexpr std::size_t packed_size = RecordingLane::packed_size;
  /// Each side's credits.
  static constexpr std::uint32_t message_credit = 16;
  static constexpr std::uint64_t byte_credit = 2 * kib;

  explicit ProtocolTest(GpuLane* gpu_lane = nullptr);
  void TearDown() override;

  /// Runs what the protocols have deferred, and the timers that are due.
  void turn();
  void wait(std::chrono::nanoseconds time);
  template <class T>
  void cancel(Future<T>& future) {
    future.cancel();
    turn();
  }
  void lose_peer();
  void give_room();
  /// Hands the lane's oldest chunk back.
  void complete_chunk(ChunkStatus status = ChunkStatus::done, Refusal refusal = Refusal::none);
  void answer(const Answer& frame);
  /// Whether the peer could use one of this side's keys.
  [[nodiscard]] bool is_open(const Handle& key) const { return domain->keys.public_table().is_live(key.id()); }
  /// The memory behind one of this side's keys.
  [[nodiscard]] std::span<std::byte> behind(const Handle& key) const;

  /// Puts or reads the first `size` bytes of `local` and `remote`.
  Future<void> put(std::size_t size, const Signal& signal = {}, Completion completion = Completion::source_reusable);
  Future<void> read(std::size_t size);

  FakeGpus& gpus = FakeGpus::instance();
  Config config;
  const Executor::Lease executor = Executor::open(true, {});
  const std::shared_ptr<Domain> domain = std::make_shared<Domain>();
  const std::shared_ptr<Domain> their_domain = std::make_shared<Domain>();
  Buffer local = filled(4 * chunk_size, 'l');
  Buffer theirs = filled(4 * chunk_size, 't');
  const Region their_region = their_domain->register_memory(theirs, Access::read_write, true, {});
  const RemoteRegion remote = import_key(their_region.key());
  /// A key of the peer's, for frames that name one.
  const Handle their_key = decode_key(their_region.key()).handle;

  RecordingLane lane;
  RecordingGpuQueue gpu;
  RecordingPeer peer;
  MessageDispatcher dispatcher{*executor, *domain, config, nullptr};
  TransferRouter router{peer};
  SendQueue queue{peer, router, message_credit, byte_credit};
  Inbox inbox{peer, lane, router, dispatcher};
  RmaInitiator rma{peer, lane, router, queue};
  GpuServer gpu_server;
  MemoryServer memory_server{peer, gpu_server};

  /// Set once the connection is gone, to what the handler for peers that go down would be told.
  std::optional<Error> peer_down;

 private:
  void on_local_close() override { inbox.refuse_announcements(); }
  void on_draining() override { peer.track_kernel_posts(); }
  [[nodiscard]] bool is_drained() const override { return rma.inflight().empty() && queue.is_idle(); }
  void on_ended(const Error& cause) override;
  bool try_release_lanes() override { return lane.chunks.empty(); }
  void on_gone(const Error& cause) override { peer_down = cause; }
  void delete_if_unused() override {}
};

template <class T>
testing::AssertionResult succeeded(Future<T>& future) {
  if (!future.ready()) return testing::AssertionFailure() << "it is still pending";
  const Result<T> result = future.result();
  return result ? testing::AssertionSuccess() : testing::AssertionFailure() << result.message();
}

/// The error of a future, which must have failed.
template <class T>
Error failure_of(Future<T>& future) {
  if (!future.ready()) throw std::logic_error{"the future is still pending"};
  return future.result().failure();
}

template <class T>
testing::AssertionResult failed(Future<T>& future, Errc code, std::string_view words = {}) {
  if (!future.ready()) return testing::AssertionFailure() << "it is still pending";
  const Error error = failure_of(future);
  if (!error) return testing::AssertionFailure() << "it has succeeded";
  if (error.code() == code && error.message().find(words) != std::string::npos) return testing::AssertionSuccess();
  return testing::AssertionFailure() << error.code().message() << ": " << error.message();
}

inline Buffer copy_of(Bytes bytes) { return {bytes.begin(), bytes.end()}; }

}  // namespace weft::detail
