// Both processes run the same functions, each on its own `Half`.
#include "service/pair.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <iostream>
#include <optional>

#include "service/meeting.hpp"
#include "service/veth.hpp"
#include "support/child.hpp"
#include "support/cpus.hpp"
#include "support/figures.hpp"
#include "support/payload.hpp"
#include "support/socket.hpp"

namespace weft::bench {
namespace {

/// The first part of the shared memory is for meeting, and each contender has another.
constexpr std::size_t shared_parts = 64;
/// A side that spins would wait for ever for one that has failed.
constexpr unsigned longest_run_s = 60;

struct Half {
  std::byte* shared = nullptr;
  Place place{};
  bool damages = false;
  std::optional<HeapMemory> pool;
  std::optional<Walk> walk;
  Contenders contenders;
  std::vector<std::unique_ptr<Backend>> backends;
  std::vector<std::unique_ptr<Backend>> retired;  ///< Kept, since the other side would report their end as a loss.
};

Half& half() {
  static Half only;
  return only;
}

std::uint64_t pattern_of(Side side) { return side == Side::near ? 1 : 2; }

/// Gives this side's result.
template <class Function>
auto on_both_sides(const Function& function) {
  alarm(longest_run_s);
  child::start([function] {
    try {
      function(Side::far);
    } catch (const std::exception& error) {
      std::cerr << "the far side: " << error.what() << '\n';  // The near side may never come to ask.
      throw;
    }
  });
  const auto result = function(Side::near);
  child::finish();
  alarm(0);
  return result;
}

void meet_the_other(Backend& backend) {
  meet(*reinterpret_cast<SharedCount*>(half().shared), [&] {
    backend.progress();
    sched_yield();  // To a worker's thread.
  });
}

/// Containers and Yama often forbid it.
bool may_read(pid_t process) {
  char byte = 0;
  const iovec local{&byte, 1}, remote{&half(), 1};
  return process_vm_readv(process, &local, 1, &remote, 1, 0) == 1;
}

Card make_backend(std::size_t index) {
  Place place = half().place;
  verify(index + 1 < shared_parts, "the number of contenders");
  place.shared = {half().shared + (index + 1) * shared_size, shared_size};
  half().backends[index] = half().contenders[index].make(place);
  Card card{.pool = place.pool.data(), .process = getpid()};
  half().backends[index]->fill_in(card);
  return card;
}

void connect_backend(std::size_t index, const Card& theirs) {
  half().backends[index]->connect(theirs);
  meet_the_other(*half().backends[index]);
}

void connect_pair(std::size_t index) {
  alarm(longest_run_s);
  const Card near = make_backend(index), far = child::call([index] { return make_backend(index); });
  child::start([index, near] { connect_backend(index, near); });
  connect_backend(index, far);
  child::finish();
}

void verify_targets(const Work& work, Pieces pieces, bool is_local) {
  const Side here = half().place.side;
  for (std::size_t index = 0; index < pieces.size(); ++index) {
    const Side from = is_local ? static_cast<Side>(index % 2) : work.source_of(index);
    if ((from == here) != is_local) continue;
    const Piece& piece = pieces[index];
    verify_pattern(half().place.pool.subspan(piece.to, piece.size), pattern_of(from), piece.from);
  }
}

Run run_half(std::size_t contender, const Work& work, std::size_t count) {
  Backend& backend = *half().backends[contender];
  const std::vector<Piece> all = half().walk->draw(work, count + count / 8 + 2);
  const std::size_t warm_up = all.size() / 18 * 2 + 2;
  const Pieces timed = Pieces{all}.subspan(warm_up);
  if (half().damages) half().place.pool[timed.back().from + timed.back().size - 1] ^= std::byte{1};

  meet_the_other(backend);
  backend.run(work, Pieces{all}.first(warm_up));
  meet_the_other(backend);
  Run run{.pieces = timed.size(), .seconds = seconds_of([&] { backend.run(work, timed); })};
  meet_the_other(backend);

  verify_targets(work, all, half().contenders[contender].family == Family::memory);
  for (const Piece& piece : timed) run.bytes += piece.size;
  return run;
}

}  // namespace

void prepare_pair(Link link) {
  allowed_cpus();
  if (link == Link::veth) gain_rights_to_namespaces();
  void* shared = mmap(nullptr, shared_parts * shared_size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  checked(shared == MAP_FAILED ? -1 : 0, "mmap");
  half().shared = static_cast<std::byte*>(shared);
}

const Contenders& start_pair(Link link, const Options& options) {
  if (link == Link::veth) join_by_veth();
  const bool may_copy = child::call([] { return may_read(getppid()); });
  on_both_sides([link, may_copy, size = options.pool_mib * MiB, seed = options.seed, damages = options.damages,
                 has_huge_pages = options.has_huge_pages](Side side) {
    pin_this_thread(side == Side::near ? Role::caller : Role::peer_caller);
    Half& mine = half();
    const Interface interface = link == Link::veth ? veth_ends.at(static_cast<std::size_t>(side)) : loopback;
    mine.pool.emplace(size, pattern_of(side), has_huge_pages);
    mine.place = {link, side, mine.pool->bytes(), interface.host, interface.name, {}};
    mine.damages = damages;
    mine.walk.emplace(size, seed);
    add_weft(mine.contenders);
    add_ucx(mine.contenders, link);
    add_limits(mine.contenders, link, may_copy);
    mine.backends.resize(mine.contenders.size());
    return true;
  });
  return half().contenders;
}

void renew_weft() {
  on_both_sides([](Side /*side*/) {
    for (std::size_t index = 0; index < half().backends.size(); ++index) {
      if (half().contenders[index].family <= Family::weft_threaded)
        half().retired.push_back(std::move(half().backends[index]));
    }
    return true;
  });
}

Run run_pair(std::size_t contender, const Work& work, std::size_t count) {
  if (!half().backends[contender]) connect_pair(contender);
  return on_both_sides([contender, work, count](Side /*side*/) { return run_half(contender, work, count); });
}

}  // namespace weft::bench
