// Each case builds a list or a queue of some length, works it off in a shuffled order, and gives the time for all that.
// A row is the time over that for a tenth of the length.
#include "scale/scale.hpp"

#include <algorithm>
#include <numeric>
#include <random>
#include <unordered_map>

#include "support/loopback.hpp"

namespace weft::bench {
namespace {

constexpr std::size_t longest = 100'000, element_size = 64;

class Growth {
 public:
  explicit Growth(const std::string& lane) : link_({{"transports", lane}}) {}

  void resize(std::size_t count) {
    order_.resize(count);
    std::iota(order_.begin(), order_.end(), 0);
    std::ranges::shuffle(order_, std::mt19937{1});  // NOLINT(bugprone-random-generator-seed): alike in every run.
    std::fill_n(target_.data(), count * element_size, std::byte{});
    for (std::size_t i = 0; i < count; ++i) *word(source_, i) = ++last_value_;
  }

  double put_list() {
    const std::vector<Element> list = elements(source_, remote_target_);
    return checked([&] { link_.out.put(list, {}, Completion::visible_at_target).get(); });
  }

  double read_list() {
    const std::vector<Element> list = elements(target_, remote_source_);
    return checked([&] { link_.out.read(list).get(); });
  }

  double puts_in_flight() {
    const std::vector<Element> list = elements(source_, remote_target_);
    return checked([&] {
      for (const Element& element : list) link_.out.put(element.local, element.remote);
      link_.out.flush().get();
    });
  }

  template <bool IsPostedFirst, std::uint64_t Mask>
  double messages() {
    return checked([&] {
      if (!IsPostedFirst) send_all();
      for (std::size_t i = 0; i < order_.size(); ++i) {
        receives_.push_back(link_.worker.receive(Match{Tag{i}, Mask}, std::span{word(target_, i), 1}));
      }
      if (IsPostedFirst) send_all();
      for (Future<Message>& receive : receives_) receive.get();
      receives_.clear();
    });
  }

  double cancelled_deadlines() {
    return seconds_of([&] {
      for (std::size_t i = 0; i < order_.size(); ++i) {
        receives_.push_back(link_.worker.receive(Tag{i}, slice(target_, i)).timeout(std::chrono::hours{1}));
      }
      for (const std::size_t i : order_) receives_[i].cancel();
      for (Future<Message>& receive : receives_) verify(receive.result().error() == Errc::cancelled, "a cancellation");
      receives_.clear();
    });
  }

  double notes() {
    return seconds_of([&] {
      for (const std::size_t i : order_) link_.out.notify(i);
      for (const std::size_t i : order_) verify(link_.worker.next_note().get().id() == i, "a note");
    });
  }

  double named_regions() {
    NamedKeys keys;
    for (const std::size_t i : order_) keys.emplace_back(std::to_string(i), source_.key());
    return seconds_of([&] {
      const Metadata metadata = link_.context.import_metadata(link_.worker.metadata("127.0.0.1:1", keys));
      for (const auto& [name, key] : keys) verify(metadata.region(name).size() == source_.size(), "a region");
    });
  }

  double tensors_of_a_table() {
    std::vector<Slice> from, to;
    for (const std::size_t i : order_) {
      from.push_back(slice(source_, i));
      to.push_back(slice(target_, i));
    }
    return checked([&] {
      const PageTable mine{from, {{"block", 2}}, element_size / 2};
      const RemotePageTable theirs = link_.context.import_table(PageTable{to, {{"block", 2}}, element_size / 2}.key());
      link_.out.put(mine.select(), theirs.select(), {}, Completion::visible_at_target).get();
    });
  }

  double granted_pages() {
    const PageTable mine{source_, element_size}, table{target_, element_size};
    return checked([&] {
      const PageGrant grant{table[order_], Access::write};
      const RemotePageTable theirs = link_.context.import_table(grant.key());
      link_.out.put(mine[order_], theirs.select(), {}, Completion::visible_at_target).get();
    });
  }

  /// What the caches alone do to work that is linear, on entries as large as a receive.
  double plain_map() {
    return seconds_of([&] {
      for (std::size_t i = 0; i < order_.size(); ++i) map_[i].back() = i;
      for (const std::size_t i : order_) verify(map_.extract(i).mapped().back() == i, "an entry");
    });
  }

 private:
  static Slice slice(const Region& region, std::size_t index) {
    return region.slice(index * element_size, element_size);
  }
  static std::uint64_t* word(const Region& region, std::size_t index) {
    return reinterpret_cast<std::uint64_t*>(region.data() + index * element_size);
  }

  [[nodiscard]] std::vector<Element> elements(const Region& local, const RemoteRegion& remote) const {
    std::vector<Element> list;
    list.reserve(order_.size());
    for (const std::size_t i : order_) list.emplace_back(slice(local, i), remote.slice(i * element_size, element_size));
    return list;
  }

  void send_all() const {
    for (const std::size_t i : order_) link_.out.send(Tag{i}, std::span{word(source_, i), 1});
    link_.out.flush().get();
  }

  double checked(const std::function<void()>& work) const {
    const double seconds = seconds_of(work);
    verify(std::ranges::equal(source_.bytes().first(order_.size() * element_size),
                              target_.bytes().first(order_.size() * element_size)),
           "the target");
    return seconds;
  }

  Loopback link_;
  Region source_ = link_.context.allocate(longest * element_size);
  Region target_ = link_.context.allocate(longest * element_size);
  RemoteRegion remote_source_ = link_.context.import_key(source_.key());
  RemoteRegion remote_target_ = link_.context.import_key(target_.key());
  std::vector<std::size_t> order_;
  std::vector<Future<Message>> receives_;
  std::unordered_map<std::size_t, std::array<std::size_t, 32>> map_;
  std::uint64_t last_value_ = 0;
};

}  // namespace

void growth(const std::string& lane) {
  constexpr std::uint64_t low_half = 0xffff'ffff;
  const std::initializer_list<std::pair<const char*, double (Growth::*)()>> cases{
      {"elements in a put", &Growth::put_list},
      {"elements in a read", &Growth::read_list},
      {"puts in flight", &Growth::puts_in_flight},
      {"posted receives", &Growth::messages<true, Match::all_bits>},
      {"posted receives with a mask", &Growth::messages<true, low_half>},
      {"unexpected messages", &Growth::messages<false, Match::all_bits>},
      {"unexpected messages, taken with a mask", &Growth::messages<false, low_half>},
      {"receives with a deadline, cancelled", &Growth::cancelled_deadlines},
      {"waiting notes", &Growth::notes},
      {"regions in metadata, found by name", &Growth::named_regions},
      {"tensors in a table's key, and their put", &Growth::tensors_of_a_table},
      {"pages in a grant, and their put", &Growth::granted_pages},
      {"entries of a std::unordered_map, without Weft", &Growth::plain_map}};
  for (const auto& [name, run] : cases) {
    Growth subject{lane};
    double shorter = 0;
    for (std::size_t count = 100; count <= longest; count *= 10) {
      std::vector<double> times(11);
      for (double& time : times) {
        subject.resize(count);
        time = (subject.*run)();
      }
      const std::string what = lane + ": " + std::to_string(count) + " " + name;
      const double time = median(times);
      constexpr double about_ten = 15;
      if (shorter == 0) {
        report(what, time * 1e6, "us");
      } else if (run == &Growth::plain_map) {
        report(what, time / shorter, "x");
      } else {
        report(what, time / shorter, "x", about_ten);
      }
      shorter = time;
    }
  }
}

}  // namespace weft::bench
