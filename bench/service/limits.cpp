// The least that a row has to do. Both sides know every piece beforehand, so nothing but the payload moves.
#include "service/backend.hpp"

#include <algorithm>
#include <cstring>

#include "service/meeting.hpp"
#include "support/socket.hpp"

namespace weft::bench {
namespace {

/// Cuts the pieces into batches of about `bytes`, for one system call each.
template <class Function>
void for_each_batch(Pieces pieces, std::size_t bytes, Function function) {
  while (!pieces.empty()) {
    std::size_t count = 0;
    for (std::size_t total = 0; count < std::min<std::size_t>(pieces.size(), UIO_MAXIOV) && total < bytes; ++count)
      total += pieces[count].size;
    function(pieces.first(count));
    pieces = pieces.subspan(count);
  }
}

std::span<iovec> list_of(Pieces pieces, std::byte* pool, std::uint32_t Piece::* end, std::vector<iovec>& list) {
  list.clear();
  for (const Piece& piece : pieces) list.push_back({pool + piece.*end, piece.size});
  return list;
}

class Bare : public Backend {
 public:
  using Backend::Backend;

  void run(const Work& work, Pieces pieces) final {
    if (work.shape != Shape::exchange) {
      work.source_of(0) == place().side ? give(pieces) : take(pieces);
      return meet(count(0), [] {});
    }
    for (std::size_t index = 0; index < pieces.size(); ++index)
      work.source_of(index) == place().side ? give(pieces.subspan(index, 1)) : take(pieces.subspan(index, 1));
  }

 protected:
  static constexpr std::size_t ring_size = 512 * KiB;

  [[nodiscard]] SharedCount& count(std::size_t index) const {
    return reinterpret_cast<SharedCount*>(place().shared.data())[index];
  }
  /// Each side writes one.
  [[nodiscard]] std::size_t way(bool is_mine) const { return is_near() == is_mine ? 0 : 1; }
  [[nodiscard]] std::byte* ring(bool is_mine) const { return &place().shared[(1 + way(is_mine)) * ring_size]; }

 private:
  virtual void give(Pieces pieces) = 0;
  virtual void take(Pieces pieces) = 0;
};

class BareSocket final : public Bare {
 public:
  BareSocket(const Place& where, std::size_t batch) : Bare(where), batch_(batch) {}

  void fill_in(Card& mine) override {
    if (is_near()) return;
    const sockaddr_in address = socket_.listen(place().host);
    std::memcpy(mine.address.data(), &address, sizeof address);
  }
  void connect(const Card& theirs) override {
    sockaddr_in address{};
    std::memcpy(&address, theirs.address.data(), sizeof address);
    is_near() ? socket_.connect(address) : socket_.accept();
  }

 private:
  void give(Pieces pieces) override {
    for_each_batch(pieces, batch_,
                   [&](Pieces batch) { socket_.write(list_of(batch, place().pool.data(), &Piece::from, list_)); });
  }
  void take(Pieces pieces) override {
    for_each_batch(pieces, batch_,
                   [&](Pieces batch) { socket_.read(list_of(batch, place().pool.data(), &Piece::to, list_)); });
  }

  std::size_t batch_;
  Socket socket_;
  std::vector<iovec> list_;
};

/// One core copies into a ring while the other copies out of it. The counts are of bytes, and only grow. Each is stored
/// with release after a copy, for the other side's acquire load.
class BareRing final : public Bare {
 public:
  BareRing(const Place& where, Copy copy_out) : Bare(where), copy_out_(copy_out) {}

 private:
  template <class CopyPart>
  void pass(Pieces pieces, bool is_writer, CopyPart copy) {
    constexpr std::size_t step = 32 * KiB;
    std::atomic<std::uint64_t>& mine = count(1 + 2 * way(is_writer) + (is_writer ? 0 : 1)).value;
    const std::atomic<std::uint64_t>& theirs = count(1 + 2 * way(is_writer) + (is_writer ? 1 : 0)).value;
    std::uint64_t& at = (is_writer ? writing_ : reading_).at;
    std::uint64_t& until = (is_writer ? writing_ : reading_).until;
    for (const Piece& piece : pieces) {
      for (std::size_t done = 0; done < piece.size;) {
        const std::size_t size = std::min(piece.size - done, step - at % step);
        const std::uint64_t end = at + (size + cache_line - 1) / cache_line * cache_line;
        spin_until([&] {
          if (end > until) until = theirs.load(std::memory_order_acquire) + (is_writer ? ring_size : 0);
          return end <= until;
        });
        copy(ring(is_writer) + at % ring_size, piece, done, size);
        done += size;
        at = end;
        if (at % step == 0) mine.store(at, std::memory_order_release);
      }
    }
    mine.store(at, std::memory_order_release);
  }

  void give(Pieces pieces) override {
    pass(pieces, true, [&](std::byte* room, const Piece& piece, std::size_t done, std::size_t size) {
      std::memcpy(room, &source(piece)[done], size);
    });
  }
  void take(Pieces pieces) override {
    pass(pieces, false, [&](const std::byte* bytes, const Piece& piece, std::size_t done, std::size_t size) {
      copy_out_(&target(piece)[done], bytes, size);
    });
  }

  struct Position {
    std::uint64_t at = 0, until = 0;
  };
  Copy copy_out_;
  Position writing_, reading_;
};

/// For a round trip: each cache line says itself that it is full, so all of a message's lines travel at once.
class BareLines final : public Bare {
 public:
  using Bare::Bare;

 private:
  struct Line {
    std::array<std::byte, cache_line - sizeof(std::uint64_t)> bytes;
    std::atomic<std::uint64_t> turn;  // Stored with release after the bytes, for the acquire load in `take`.
  };
  static constexpr std::size_t room = sizeof(Line::bytes);

  static void copy_line(std::byte* to, const std::byte* from, std::size_t left) {
    left >= room ? std::memcpy(to, from, room) : std::memcpy(to, from, left);
  }
  void give(Pieces pieces) override {
    const std::span<const std::byte> bytes = source(pieces.front());
    auto* line = reinterpret_cast<Line*>(ring(true));
    ++given_;
    for (std::size_t at = 0; at < bytes.size(); at += room, ++line) {
      copy_line(line->bytes.data(), &bytes[at], bytes.size() - at);
      line->turn.store(given_, std::memory_order_release);
    }
  }
  void take(Pieces pieces) override {
    const std::span<std::byte> bytes = target(pieces.front());
    const auto* line = reinterpret_cast<const Line*>(ring(false));
    ++taken_;
    for (std::size_t at = 0; at < bytes.size(); at += room, ++line) {
      spin_until([&] {
        for (std::size_t ahead = 1; ahead < 4; ++ahead) __builtin_prefetch(line + ahead);
        return line->turn.load(std::memory_order_acquire) == taken_;
      });
      copy_line(&bytes[at], line->bytes.data(), bytes.size() - at);
    }
  }

  std::uint64_t given_ = 0, taken_ = 0;
};

/// The kernel copies from heap to heap: the target's core reads, and with two cores the source's writes as well.
class BareKernelCopy final : public Bare {
 public:
  BareKernelCopy(const Place& where, std::size_t cores) : Bare(where), cores_(cores) {}

  void connect(const Card& theirs) override { theirs_ = theirs; }

 private:
  void give(Pieces pieces) override {
    if (cores_ == 2) copy(pieces, process_vm_writev, &Piece::from, &Piece::to, 1);
  }
  void take(Pieces pieces) override { copy(pieces, process_vm_readv, &Piece::to, &Piece::from, 0); }

  template <class Call>
  void copy(Pieces pieces, Call call, std::uint32_t Piece::* here, std::uint32_t Piece::* there, std::size_t turn) {
    for_each_batch(pieces, 256 * KiB, [&](Pieces batch) {
      if (turn++ % cores_ != 0) return;
      checked(call(theirs_.process, list_of(batch, place().pool.data(), here, local_).data(), batch.size(),
                   list_of(batch, theirs_.pool, there, remote_).data(), batch.size(), 0),
              "copying between processes");
    });
  }

  std::size_t cores_;
  Card theirs_;
  std::vector<iovec> local_, remote_;
};

/// Each side copies every other piece within its own pool.
class BareMemory final : public Bare {
 public:
  BareMemory(const Place& where, Copy copy) : Bare(where), copy_(copy) {}

 private:
  void give(Pieces pieces) override {
    for (std::size_t index = is_near() ? 0 : 1; index < pieces.size(); index += 2)
      copy_(target(pieces[index]).data(), source(pieces[index]).data(), pieces[index].size);
  }
  void take(Pieces pieces) override { give(pieces); }

  Copy copy_;
};

template <class Way, class... Arguments>
void add_way(Contenders& all, Family family, std::string name, bool (*suits)(const Work&), Arguments... arguments) {
  all.push_back(
      {family, std::move(name), suits, [=](const Place& place) { return std::make_unique<Way>(place, arguments...); }});
}

}  // namespace

void add_limits(Contenders& all, Link link, bool may_copy_between_processes) {
  const auto any = [](const Work& /*work*/) { return true; };
  const auto trips = [](const Work& work) { return work.shape == Shape::exchange; };
  const auto bulk = [](const Work& work) { return work.shape != Shape::exchange; };
  if (link != Link::shm) {
    add_way<BareSocket>(all, Family::limit, "a socket, 128 KiB a call", any, 128 * KiB);
    add_way<BareSocket>(all, Family::limit, "a socket, 512 KiB a call", bulk, 512 * KiB);
    add_way<BareSocket>(all, Family::limit, "a socket, 2 MiB a call", bulk, 2 * MiB);
    return;
  }
  add_way<BareLines>(all, Family::limit, "cache lines", trips);
  add_way<BareRing>(all, Family::limit, "a ring", any, copy_plain);
  add_way<BareMemory>(all, Family::memory, "memcpy by two cores", bulk, copy_plain);
  if (const Copy streaming = streaming_copy()) {
    add_way<BareRing>(all, Family::limit, "a ring, streamed out", bulk, streaming);
    add_way<BareMemory>(all, Family::memory, "streaming stores by two cores", bulk, streaming);
  }
  if (!may_copy_between_processes) return;
  add_way<BareKernelCopy>(all, Family::limit, "process_vm_readv", bulk, std::size_t{1});
  add_way<BareKernelCopy>(all, Family::limit, "process_vm_readv and writev", bulk, std::size_t{2});
}

}  // namespace weft::bench
