// Turns the chunks of one rail into writes and reads, with keys that it borrows, and lends this side's keys.
#pragma once

#include "transports/fabric/key_sites.hpp"

namespace weft::detail::fabric {

class Rail;

/// The `Route::method` of a chunk with GPU memory at either end.
inline constexpr std::uint8_t with_gpu = 1;
/// Where buffers have to be registered, a smaller one that lies in no region is copied instead.
inline constexpr std::uint64_t worth_registering = 256 * kib;

class Mover : Immovable {
 public:
  explicit Mover(Rail& rail) noexcept : rail_(rail) {}
  ~Mover();

  void post(Chunk& chunk);
  /// Gives up on a chunk of any mover. True if its local bytes are free at once.
  static bool abandon(Chunk& chunk);
  /// Gives up on all chunks, and on those to come. `on_closed` follows when they have completed.
  void close(Callback on_closed);
  [[nodiscard]] bool is_closing() const noexcept { return on_closed_.has_value(); }
  [[nodiscard]] bool holds_buffers() const noexcept { return requests_ != 0; }
  [[nodiscard]] bool awaits_keys() const noexcept { return awaited_ != 0; }

  /// Lends a key unasked if this rail's card suits its memory, and otherwise only says where that lies.
  void offer(const Handle& handle, bool suits);
  /// Makes what was written through a key of this side's visible to kernels. After false the connection has failed.
  bool flush_to_gpu(const Handle& handle);

  // What the rail reports.
  void on_restart();
  void on_registered();
  void on_peer_agreed();
  void on_ready();
  void on_down();
  /// `is_first_failure` if this request is what ends the epoch.
  void on_done(const Request& request, bool is_first_failure);
  /// False if the message is malformed.
  bool on_control(ControlType type, Bytes body);

 private:
  struct Borrowed;
  struct Job : Link<Job>, Pooled {
    Job(Mover& its_mover, Chunk& its_chunk) noexcept : mover(its_mover), chunk(its_chunk), rest(its_chunk.range) {}

    Mover& mover;
    Chunk& chunk;
    SegmentRange rest;  ///< What has not been posted.
    Borrowed* key = nullptr;
    ChunkStatus status = ChunkStatus::done;
    Station* station = nullptr;  ///< That of its requests, while it has any.
    unsigned requests = 0;
    std::optional<std::uint8_t> slot;  ///< While its writes carry marks in this epoch.
    std::uint16_t untold_marks = 0;
    bool has_begun = false;
    bool needs_gpu_flush = false;
    bool owes_release = false;                              ///< It was abandoned while the provider had its bytes.
    Clock::time_point deadline = Clock::time_point::max();  ///< When the port is closed to end its requests.
  };
  struct Borrowed {
    std::optional<KeyLoan> loan;  ///< Empty until the peer has answered.
    Error why_not_lent;
    std::size_t users = 0;
    List<Job> waiting;
  };

  [[nodiscard]] EventLoop& loop() const noexcept;
  void admit(Job& job);
  void start(Job& job);
  void pump();
  bool post_piece(Job& job);
  void begin(Job& job);
  void tell_marks(Job& job, std::uint32_t tally);
  Request* prepare(const Job& job, std::byte* data, std::uint64_t& size);
  bool give_up(Job& job);
  void cut_short(Job& job, ChunkStatus status);
  void retire(Job& job);
  void stop_using_key(Job& job);
  void give_back_if_due(const Handle& handle, const Borrowed& key);
  void report();
  void set_deadline(Job& job);
  void check_deadlines();
  bool on_loan(Bytes body, bool is_offer);
  void send_elsewhere(const Handle& handle);
  bool try_lend(const KeyWish& wish, ControlType as, bool suits = true);

  Rail& rail_;
  ByHandle<Borrowed> keys_;
  ByHandle<Site> wished_;  // The keys of this side's that the peer waits for, while threads register them.
  std::size_t awaited_ = 0;
  PoolVector<Handle> offered_;  // In this turn.
  unsigned requests_ = 0;
  // A job is in one of these, or waits for its key.
  List<Job> held_;     // Until the rail is ready.
  List<Job> queued_;   // Until all of it is posted.
  List<Job> parked_;   // While a thread registers its region.
  List<Job> posted_;   // Until its requests have completed.
  List<Job> fenced_;   // A write that has failed, until nothing of it can land.
  List<Job> retired_;  // Until the sink has been told.
  std::optional<Callback> on_closed_;
  bool is_closed_ = false;
  Deferred report_{Callback::to<&Mover::report>(this)};
  Timer deadlines_{Callback::to<&Mover::check_deadlines>(this)};
};

}  // namespace weft::detail::fabric
