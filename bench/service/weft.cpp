// Weft with its default settings, but for the lane and a trusted network.
#include "service/backend.hpp"

#include <weft/weft.hpp>

#include <cstring>

#include "support/cpus.hpp"

namespace weft::bench {
namespace {

/// With fewer than four CPUs a worker's thread shares its process's one.
WorkerOptions worker_options(Mode mode, Side side) {
  if (mode != Mode::threaded || allowed_cpus().size() < 4) return {.mode = mode};
  return {.mode = mode, .cpu = cpu_for(side == Side::near ? Role::worker : Role::peer_worker)};
}

Settings settings_for(Link link) {
  Settings settings{{"transports", link == Link::shm ? "shm" : "tcp"}, {"network", "trusted"}};
  if (link == Link::veth) settings.set("allow", "anyone");  // Nobody else is on that link.
  return settings;
}

class WeftEnd final : public Library {
 public:
  WeftEnd(const Place& where, Mode mode)
      : Library(where),
        context_(settings_for(where.link)),
        pool_(context_.register_memory(where.pool)),
        worker_(context_, worker_options(mode, where.side)) {}

  void fill_in(Card& mine) override {
    const Key key = pool_.key();
    std::memcpy(mine.key.data(), key.data(), mine.key_size = key.size());
    if (is_near()) return;
    listener_ = worker_.listen(std::string{place().host} + ":0");
    listener_.address().copy(mine.address.data(), mine.address.size() - 1);
  }

  void connect(const Card& theirs) override {
    remote_ = context_.import_key({theirs.key.data(), theirs.key_size});
    peer_ = is_near() ? worker_.connect(theirs.address.data()).get() : listener_.accept().get();
  }

  void progress() override { worker_.progress(); }

 private:
  void send(std::size_t slot, std::span<const std::byte> bytes) override { others_[slot] = peer_.send(tag, bytes); }
  void receive(std::size_t slot, std::span<std::byte> bytes) override { receives_[slot] = worker_.receive(tag, bytes); }
  void read(std::size_t slot, const Piece& piece) override {
    others_[slot] = peer_.read(pool_.slice(piece.to, piece.size), remote_.slice(piece.from, piece.size));
  }
  void put(std::size_t slot, Pieces pages) override {
    list_.clear();
    for (const Piece& page : pages)
      list_.emplace_back(pool_.slice(page.from, page.size), remote_.slice(page.to, page.size));
    others_[slot] = peer_.put(list_, {}, Completion::visible_at_target);
  }
  void wait(std::size_t slot) override {
    if (!receives_[slot].valid()) return others_[slot].get();
    receives_[slot].get();
  }

  static constexpr Tag tag{1};
  Context context_;
  Region pool_;
  Worker worker_;
  Listener listener_;
  Endpoint peer_;
  RemoteRegion remote_;
  std::vector<Element> list_;
  std::array<Future<Message>, slots> receives_;
  std::array<Future<>, slots> others_;
};

}  // namespace

void add_weft(Contenders& all) {
  const auto add = [&](Family family, const char* name, Mode mode) {
    all.push_back({family, name, [](const Work& /*any*/) { return true; },
                   [mode](const Place& place) { return std::make_unique<WeftEnd>(place, mode); }});
  };
  add(Family::weft_inline, "Weft, inline", Mode::inline_progress);
  add(Family::weft_threaded, "Weft, threaded", Mode::threaded);
}

}  // namespace weft::bench
