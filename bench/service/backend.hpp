// What is measured: a library or a bare way to move bytes, of which each of the two processes holds one end.
#pragma once

#include <sys/types.h>

#include <functional>
#include <memory>
#include <string>

#include "service/plan.hpp"

namespace weft::bench {

enum class Link : std::uint8_t { shm, tcp, veth };

/// Where one end is.
struct Place {
  Link link;
  Side side;
  std::span<std::byte> pool;
  const char* host;
  const char* interface;
  std::span<std::byte> shared;  ///< Memory that both have mapped, for this back end alone. It starts zeroed.
};

/// What an end tells the other.
struct Card {
  std::array<char, 640> address{};
  std::array<char, 256> key{};
  std::size_t key_size = 0;
  std::byte* pool = nullptr;
  pid_t process = 0;
};

/// Both sides make each call at the same time.
class Backend {
 public:
  explicit Backend(const Place& place) : place_(place) {}
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  virtual void fill_in(Card& /*mine*/) {}
  virtual void connect(const Card& /*theirs*/) {}
  /// On the near side, it returns when all the pieces have landed.
  virtual void run(const Work& work, Pieces pieces) = 0;
  /// Called until the other side's call has returned too.
  virtual void progress() {}

 protected:
  [[nodiscard]] const Place& place() const { return place_; }
  [[nodiscard]] bool is_near() const { return place_.side == Side::near; }
  [[nodiscard]] std::span<std::byte> source(const Piece& piece) const {
    return {place_.pool.data() + piece.from, piece.size};
  }
  [[nodiscard]] std::span<std::byte> target(const Piece& piece) const {
    return {place_.pool.data() + piece.to, piece.size};
  }

 private:
  Place place_;
};

/// The work as a program does it with a library. An operation holds its slot until it has been waited for.
class Library : public Backend {
 public:
  static constexpr std::size_t slots = 32;

  using Backend::Backend;
  void run(const Work& work, Pieces pieces) final;

 private:
  virtual void send(std::size_t slot, std::span<const std::byte> bytes) = 0;
  virtual void receive(std::size_t slot, std::span<std::byte> bytes) = 0;
  virtual void read(std::size_t slot, const Piece& piece) = 0;
  /// Is done when the pages are at the target.
  virtual void put(std::size_t slot, Pieces pages) = 0;
  virtual void wait(std::size_t slot) = 0;

  template <class Post>
  void keep_in_flight(std::size_t window, std::size_t count, Post post);
  void exchange(Pieces pieces);
  void tell_of_the_end(bool is_teller);

  std::array<std::byte, 8> word_{};
};

enum class Family : std::uint8_t {
  weft_inline,
  weft_threaded,
  ucx,
  limit,   ///< Moves the bytes from one heap to the other, with no headers, matching or checks.
  memory,  ///< Copies them within each process, which no transfer between heaps can do.
};
inline constexpr std::array<std::string_view, 5> family_names{"inline", "threaded", "ucx", "limit", "memcpy"};

struct Contender {
  Family family;
  std::string name;
  std::function<bool(const Work&)> suits;
  std::function<std::unique_ptr<Backend>(const Place&)> make;
};
using Contenders = std::vector<Contender>;

void add_weft(Contenders& all);
/// Adds none to a build without UCX.
void add_ucx(Contenders& all, Link link);
void add_limits(Contenders& all, Link link, bool may_copy_between_processes);

inline constexpr std::size_t shared_size = 2 * MiB;

}  // namespace weft::bench
