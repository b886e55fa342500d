// The tests that a kernel posts, with -a: the host builds the lists, launches, and drives the worker meanwhile.
#include <weft/cuda.hpp>

#include <stdexcept>

#include "perf/workload.hpp"

namespace weft::apps::perf {
namespace {

constexpr std::size_t word_size = sizeof(std::uint64_t);

class FromKernel final : public Workload {
 public:
  FromKernel(Link& link, const Plan& run)
      : Workload(link, run), adds_(run.verb() == Verb::counter_inc), posts_(source_ != nullptr) {
    if (posts_) check_fit(gpu().load(run.posting, run.verb()));
    if (!target_ || !(ping_pong_ || adds_)) return;
    // A kernel can wait only for words in GPU memory, wherever the data goes.
    const std::vector<std::byte> zeros(run.posters() * word_size);
    words_.emplace(link.context(), zeros.size(), ping_pong_ || run.target_on_gpu ? gpu_.get() : nullptr, run.heap);
    words_->write(0, zeros);
  }
  FromKernel(const FromKernel&) = delete;
  FromKernel& operator=(const FromKernel&) = delete;
  // After a failure the kernel may still run. The worker is gone by now, which ends it.
  ~FromKernel() override {
    if (posts_) gpu().settle();
  }

  void open() override {
    const std::string data_key = link_.exchange(target_ ? target_->region().key().text() : "");
    const std::string words_key = link_.exchange(words_ ? words_->region().key().text() : "");
    // Neither side launches until both have all that they need: allocating would wait for a kernel that waits.
    link_.agree(posts_ ? attempt([&] { describe_job(data_key, words_key); }).message() : "");
  }

  void drive(Iterations iterations, Meter& meter) override { take_part(iterations, meter); }

  void serve(Iterations iterations) override {
    NoMeter untimed;
    take_part(iterations, untimed);
  }

  void describe(Findings& findings) const override {
    // The lists are all alike. Where only counters are queued, that matters only to a test that has one.
    const bool is_queued = lists_.front().explain().find(their_words_ ? "queued" : "queued for") != std::string::npos;
    findings.way = {std::string{name(job_.verb)}, is_queued ? "queued" : "mapped"};
    findings.channels = job_.list.channel_count();
  }

 private:
  [[nodiscard]] Gpu& gpu() const noexcept { return static_cast<Gpu&>(*gpu_); }

  /// Blocks that wait for others must all run at once. In a ping-pong the peer's blocks, and Weft's own kernels, may
  /// need room on the same GPU.
  void check_fit(std::uint64_t resident_blocks) const {
    if (!ping_pong_ && run_.posting.level != Level::grid) return;
    const std::uint64_t most = ping_pong_ ? resident_blocks / 3 : resident_blocks;
    if (run_.posting.blocks <= most) return;
    throw std::invalid_argument{"-T: the blocks of this test wait for each other, and the GPU has room for " +
                                std::to_string(most) + " of that size"};
  }

  void describe_job(const std::string& data_key, const std::string& words_key) {
    const Layout& mine = source_->layout();
    job_.posting = run_.posting;
    job_.verb = run_.verb();
    if (ping_pong_) job_.turn = link_.role() == Role::client ? Turn::first : Turn::second;
    job_.requests = static_cast<std::uint32_t>(run_.window / run_.posting.flow_window);
    job_.posters = run_.posting.posters();
    job_.slots = static_cast<std::uint32_t>(mine.slots);
    job_.slot_size = mine.slot_size;
    job_.size = mine.place_size;

    if (!words_key.empty()) their_words_ = link_.context().import_key(words_key);
    const RemoteRegion remote = link_.context().import_key(data_key);
    if (job_.verb == Verb::put_multi) {
      list_each_place(remote);
    } else {
      add_list(adds_ ? std::vector<Element>{} : std::vector<Element>{{source_->region(), remote}});
      if (job_.verb == Verb::put_multi_partial) choose_parts();
    }
    job_.list = lists_.front().handle();
    if (!ping_pong_) return;
    counters_ = make_device_counters(link_.worker(), words_->region()).get();
    job_.counters = counters_.handle();
  }

  void add_list(std::vector<Element> elements) {
    if (their_words_) {
      job_.counter_element = static_cast<std::uint32_t>(elements.size());
      elements.emplace_back(Slice{}, *their_words_);
    }
    lists_.push_back(make_device_list(link_.worker(), elements).get());
  }

  /// Calls `function(local offset, remote offset, size)` for each element of each place, in order.
  template <class Function>
  void for_each_element(Function function) const {
    const Layout& mine = source_->layout();
    const Layout theirs{run_, other_side(link_.role())};
    for (std::size_t place = 0; place < mine.slots * job_.posters; ++place) {
      const std::size_t slot = place / job_.posters;
      const std::size_t poster = place % job_.posters;
      for (std::size_t element = 0; element < run_.sizes.size(); ++element) {
        function(mine.offset(slot, element, poster), theirs.offset(slot, element, poster), run_.sizes[element]);
      }
    }
  }

  void list_each_place(const RemoteRegion& remote) {
    std::vector<Element> elements;
    std::vector<device::List> handles;
    for_each_element([&](std::size_t here, std::size_t there, std::size_t size) {
      elements.emplace_back(source_->region().slice(here, size), remote.slice(there, size));
      if (elements.size() < run_.sizes.size()) return;
      add_list(std::exchange(elements, {}));
      handles.push_back(lists_.back().handle());
    });
    job_.lists = upload(handles);
  }

  void choose_parts() {
    std::vector<device::Part> parts;
    for_each_element(
        [&](std::size_t here, std::size_t there, std::size_t size) { parts.push_back({0, here, there, size}); });
    job_.parts = upload(parts);
    job_.part_count = static_cast<std::uint32_t>(run_.sizes.size());
  }

  template <class T>
  const T* upload(const std::vector<T>& values) {
    const auto bytes = std::as_bytes(std::span{values});
    table_ = gpu_->allocate(bytes.size());
    gpu_->copy(table_.get(), bytes.data(), bytes.size());
    return reinterpret_cast<const T*>(table_.get());
  }

  template <class AnyMeter>
  void take_part(Iterations iterations, AnyMeter& meter) {
    if (!run_.verify || adds_) {
      if (posts_) run_kernel(iterations, meter);
      if (run_.verify) verify_words(iterations.end);
      return;
    }
    // The host writes and checks the payloads, so there is a launch for each round.
    for_each_round(iterations, [&](Iterations round) {
      if (posts_) prepare_round(round);
      std::ignore = link_.exchange({});  // The round before has been checked.
      if (posts_) run_kernel(round, meter);
      // In a ping-pong the counters alone vouch for the data.
      if (!ping_pong_) std::ignore = link_.exchange({});
      if (target_) verify_round(round);
    });
  }

  void verify_words(std::uint64_t expected) {
    std::ignore = link_.exchange({});
    if (!words_) return;
    std::vector<std::uint64_t> words(run_.posters());
    words_->read(0, std::as_writable_bytes(std::span{words}));
    for (const std::uint64_t word : words) verify_number(expected - 1, "a poster's counter", word, expected);
  }

  /// Returns when all that the kernel posted is at the target.
  template <class AnyMeter>
  void run_kernel(Iterations iterations, AnyMeter& meter) {
    if (iterations.first == iterations.end) return;
    job_.first = iterations.first;
    job_.end = iterations.end;
    job_.first_slot = static_cast<std::uint32_t>(source_->layout().slot_of(iterations.first));
    gpu().launch(job_);

    std::uint64_t recorded = 0;
    Progress progress;
    while ((progress = gpu().progress()).status == device::Status::pending) {
      link_.poll();
      if (progress.iterations <= recorded) continue;
      meter.record(progress.iterations - recorded);
      recorded = progress.iterations;
    }
    if (progress.status != device::Status::ok) report_failure(progress.status);
    flush().value();
    meter.record(iterations.end - iterations.first - recorded);
  }

  [[nodiscard]] Result<void> flush() const {
    std::vector<Future<void>> flushes;
    flushes.reserve(lists_.size());
    for (const DeviceList& list : lists_) flushes.push_back(list.flush());
    return when_all(std::move(flushes)).result();
  }

  [[noreturn]] void report_failure(device::Status status) const {
    std::string message =
        "the kernel that posts to " + link_.peer().name() + " ended with the status '" + device::name(status) + '\'';
    if (status == device::Status::failed) message += ": " + flush().message();
    if (status == device::Status::peer_lost) Error{Errc::peer_lost, message}.raise();
    if (status == device::Status::closed) Error{Errc::closed, message}.raise();
    throw std::runtime_error{message};
  }

  const bool adds_;
  const bool posts_;
  std::optional<Memory> words_;  // A counter for each of the peer's posters.
  std::optional<RemoteRegion> their_words_;
  std::vector<DeviceList> lists_;
  DeviceCounters counters_;
  Gpu::Allocation table_;  // What `job_.lists` or `job_.parts` points to.
  Job job_;
};

}  // namespace

std::unique_ptr<Workload> make_from_kernel(Link& link, const Plan& run) {
  return std::make_unique<FromKernel>(link, run);
}

}  // namespace weft::apps::perf
