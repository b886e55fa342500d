// The data goes as large messages, which Weft spreads over all paths. Several are in flight, so while the workers move
// some, the sender reads the next and the receiver writes the last.
#include "cp/copy.hpp"

#include <algorithm>
#include <cstring>
#include <deque>
#include <iomanip>
#include <sstream>
#include <stdexcept>

#include "cp/crc32c.hpp"
#include "cp/progress.hpp"

namespace weft::apps::cp {
namespace {

constexpr std::string_view protocol = "weft cp 3";
/// Chunks in flight. More than the link needs would only push each other out of the caches.
constexpr std::uint64_t least_window = 4, most_window = (std::uint64_t{32} << 20) / chunk_size;
/// A chunk takes two round trips, so one for each such part of a trip is enough for 5 GB/s.
constexpr std::chrono::microseconds trip_per_chunk{75};

bool needs_window(std::uint64_t size) { return size > least_window * chunk_size; }

/// The receiver's part, right after it has sent a letter.
std::uint64_t offer_window(const Link& link) {
  const auto began = std::chrono::steady_clock::now();
  link.await(link.peer.flush());
  const auto window = static_cast<std::uint64_t>((std::chrono::steady_clock::now() - began) / trip_per_chunk);
  link.send(Letter{}.add(window));
  return window;
}

/// The buffers that the chunks take in turn, and the checksum of those that have been through them.
class Chunks {
 public:
  Chunks(const Context& context, std::uint64_t size, std::uint64_t offered_window)
      : window(std::clamp(offered_window, least_window, most_window)),
        size_(size),
        stride_(std::min<std::uint64_t>(size, chunk_size) + 4096),
        buffers_(context.allocate(stride_ * std::clamp<std::uint64_t>(count(), 1, window), Access::none)) {}

  [[nodiscard]] std::uint64_t count() const { return (size_ + chunk_size - 1) / chunk_size; }
  [[nodiscard]] std::uint64_t end_of(std::uint64_t chunk) const { return std::min(size_, (chunk + 1) * chunk_size); }
  [[nodiscard]] Slice message(std::uint64_t chunk) const {
    return buffers_.slice(chunk % window * stride_, end_of(chunk) - chunk * chunk_size + sizeof sum_);
  }
  [[nodiscard]] std::span<std::byte> data(std::uint64_t chunk) const {
    return message(chunk).bytes().first(end_of(chunk) - chunk * chunk_size);
  }

  /// Call one of these for each chunk, in order.
  void seal(std::uint64_t chunk) {
    sum_ = crc32c(data(chunk), sum_);
    std::memcpy(std::to_address(data(chunk).end()), &sum_, sizeof sum_);
  }
  bool is_intact(std::uint64_t chunk) {
    sum_ = crc32c(data(chunk), sum_);
    return std::memcmp(std::to_address(data(chunk).end()), &sum_, sizeof sum_) == 0;
  }

  [[nodiscard]] std::string summary(const Manifest& manifest, const std::string& target, bool replaced) const {
    const double seconds = std::chrono::duration<double>{std::chrono::steady_clock::now() - start_}.count();
    const auto files = std::ranges::count(manifest.entries, Kind::file, &Entry::kind);
    const auto size = static_cast<double>(size_);
    std::ostringstream line;
    line << (replaced ? "replaced " : "created ") << in_quotes(target) << ": " << files
         << (files == 1 ? " file, " : " files, ") << in_units(size) << " in " << std::fixed << std::setprecision(2)
         << seconds << " s, " << in_units(size / seconds) << "/s, CRC-32C " << std::hex << std::setfill('0')
         << std::setw(8) << sum_;
    return line.str();
  }

  const std::uint64_t window;

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  std::uint64_t size_;
  std::size_t stride_;
  Region buffers_;  // An operation keeps it alive, so an exception need not wait for those in flight.
  std::uint32_t sum_ = 0;
};

template <class T>
T await_oldest(const Link& link, std::deque<Future<T>>& futures) {
  Future<T> oldest = std::move(futures.front());
  futures.pop_front();
  return link.await(std::move(oldest));
}

}  // namespace

Letter Request::to_letter() const {
  Letter letter;
  letter.add(protocol).add(fetches).add(path);
  letter.add(static_cast<std::uint64_t>(wishes.naming)).add(static_cast<std::uint64_t>(wishes.replacing));
  return letter;
}

Request Request::from_letter(Letter letter) {
  if (letter.take_text() != protocol) throw std::runtime_error{"the two sides run different versions of weft cp"};
  return {
      letter.take_number() != 0, letter.take_text(), {Naming{letter.take_number()}, Replacing{letter.take_number()}}};
}

std::string send_copy(const Link& link, Source& source, bool quiet) {
  const std::uint64_t size = source.manifest().size();
  link.send(source.manifest().to_letter());
  std::ignore = link.receive();

  Chunks chunks{link.context, size, needs_window(size) ? link.receive().take_number() : 0};
  Progress progress{quiet};
  std::deque<Future<>> sends;
  for (std::uint64_t chunk = 0, posted = 0; chunk < chunks.count(); ++chunk) {
    for (; posted < std::min(chunks.count(), chunk + chunks.window); ++posted) {
      source.read(chunks.data(posted));
      chunks.seal(posted);
      sends.push_back(link.peer.send(chunk_tag, chunks.message(posted)));
    }
    await_oldest(link, sends);
    progress.show(chunks.end_of(chunk), size);
  }
  source.require_unchanged();
  link.send({});

  Result<Letter> answer = attempt([&] { return link.receive(); });
  if (!answer) {
    Error{answer.error() == Errc::closed ? Errc::closed : Errc::outcome_unknown,
          answer.message() + ". All was sent, so the target may be complete"}
        .raise();
  }
  const std::string target = answer->take_text();
  return chunks.summary(source.manifest(), target, answer->take_number() != 0);
}

std::string receive_copy(const Link& link, Place place, Wishes wishes, bool quiet) {
  const Manifest manifest = Manifest::from_letter(link.receive());
  const std::uint64_t size = manifest.size();
  Target target{std::move(place), wishes, manifest};
  link.send({});

  Chunks chunks{link.context, size, needs_window(size) ? offer_window(link) : 0};
  Progress progress{quiet};
  std::deque<Future<Message>> receives;
  for (std::uint64_t chunk = 0, posted = 0; chunk < chunks.count(); ++chunk) {
    for (; posted < std::min(chunks.count(), chunk + chunks.window); ++posted) {
      receives.push_back(link.peer.receive(chunk_tag, chunks.message(posted)));
    }
    if (await_oldest(link, receives).size != chunks.message(chunk).size() || !chunks.is_intact(chunk)) {
      throw std::runtime_error{"the data was damaged on the way: the checksum of its first " +
                               std::to_string(chunks.end_of(chunk)) + " bytes is wrong"};
    }
    target.write(chunks.data(chunk));
    progress.show(chunks.end_of(chunk), size);
  }
  std::ignore = link.receive();
  const bool replaced = target.commit();

  // The copy is there, whether or not the sender still hears of it.
  std::ignore = attempt([&] { link.send(Letter{}.add(target.shown()).add(replaced)); });
  return chunks.summary(manifest, target.shown(), replaced);
}

}  // namespace weft::apps::cp
