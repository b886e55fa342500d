// Carrying calls to a child and their outcomes back.
#include "gpu/support/end.hpp"

#include <cstdlib>

namespace weft::test {
namespace {

/// Starting CUDA takes a third of a second, so a child whose test went well serves the next one too.
std::unique_ptr<Child> spare_child;

class SpareChild : public ::testing::Environment {
  void TearDown() override { spare_child.reset(); }
};
[[maybe_unused]] const auto* const spare_child_keeper = ::testing::AddGlobalTestEnvironment(new SpareChild);

/// Both processes run one binary, so a function lies at the same distance from this one in each.
std::uintptr_t code_origin() { return reinterpret_cast<std::uintptr_t>(&code_origin); }

void tell_long(const Channel& channel, std::string_view text) {
  constexpr std::size_t most = 60 * KiB;
  for (std::size_t at = 0; at < text.size(); at += most) channel.tell(text.substr(at, most));
  channel.tell("");
}

std::string hear_long(const Channel& channel) {
  std::string text;
  for (std::string more; !(more = channel.hear()).empty();) text += more;
  return text;
}

void answer_call(const Channel& parent, Party& party, std::uintptr_t distance) {
  const std::string text = parent.hear();
  std::vector<std::max_align_t> function(text.size() / sizeof(std::max_align_t) + 1);
  std::memcpy(function.data(), text.data(), text.size());
  // ThreadSanitizer cannot follow an order that runs through another process, so it is shown one through the worker.
  catch_up(party.worker);
  const auto call = reinterpret_cast<End::Call>(code_origin() + distance);
  const Result<std::string> result = attempt([&] { return call(party, function.data()); });
  catch_up(party.worker);
  parent.tell(std::to_string(result.error().value()));
  tell_long(parent, result ? *result : result.message());
  if (!result) parent.tell(std::to_string(result.failure().real_size()));
}

void serve(const Channel& parent) {
  std::optional<Party> party;
  while (const std::optional<std::string> command = parent.next_command()) {
    if (*command == "open") {
      party.emplace(hear_settings(parent), Mode::threaded);
    } else if (*command == "close") {
      party.reset();
      parent.tell(::testing::UnitTest::GetInstance()->Failed() ? "failed" : "closed");
    } else {
      answer_call(parent, *party, std::stoull(*command));
    }
  }
}

std::unique_ptr<Child> start_child(const std::vector<std::string>& launcher) {
  return std::make_unique<Child>([](const Channel& parent) { serve(parent); }, launcher);
}

}  // namespace

std::size_t Party::keep(Future<std::uint64_t> future) {
  started.push_back(std::move(future));
  return started.size() - 1;
}
std::size_t Party::keep(Future<void> future) {
  return keep(future.then([] { return std::uint64_t{0}; }));
}
std::size_t Party::keep(Future<Message> future) {
  return keep(future.then([](const Message& message) -> std::uint64_t { return message.size; }));
}
std::size_t Party::keep(Future<Note> future) {
  return keep(future.then([](const Note& note) { return note.id(); }));
}

End::End(Place place, const Settings& settings, Mode mode) {
  if (place == Place::same_process) {
    party_.emplace(settings, mode);
    return;
  }
  if (place == Place::process_without_driver) {
    // The loader takes the first file of that name, and gives up if it is no library.
    broken_driver_.emplace().write("libcuda.so.1", "");
    const char* path = std::getenv("LD_LIBRARY_PATH");  // NOLINT(concurrency-mt-unsafe)
    child_ = start_child({"env", "LD_LIBRARY_PATH=" + broken_driver_->path() + (path ? std::string{":"} + path : "")});
  } else {
    child_ = spare_child ? std::move(spare_child) : start_child({});
  }
  child_->tell("open");
  tell_settings(*child_, settings);
}

End::~End() {
  if (!child_ || ::testing::Test::HasFailure()) return;
  resume();
  const Result<void> closed = attempt([&] {
    child_->tell("close");
    child_->await("closed");
  });
  EXPECT_TRUE(succeeds(closed));
  if (closed && !broken_driver_) spare_child = std::move(child_);
}

void End::end_spare_process() { spare_child.reset(); }

std::string End::call_child(Call call, const void* function, std::size_t size) {
  child_->tell(std::to_string(reinterpret_cast<std::uintptr_t>(call) - code_origin()));
  child_->tell({static_cast<const char*>(function), size});
  const int code = std::stoi(child_->hear());
  std::string answer = hear_long(*child_);
  if (code != 0) Error{static_cast<Errc>(code), answer, std::stoull(child_->hear())}.raise();
  return answer;
}

Block End::make(Kind kind, std::size_t size, std::uint64_t seed, int gpu) {
  const Block block = run([=](Party& party) {
    party.allocations.emplace_back(party.context, kind, size, gpu);
    return Block{party.allocations.size() - 1, size, kind};
  });
  refill(block, seed);
  return block;
}

void End::refill(Block block, std::uint64_t seed) {
  run([=](Party& party) { party[block].assign(seed == 0 ? Bytes(block.size) : pattern(block.size, seed)); });
}

Bytes End::contents(Block block) {
  return run([=](Party& party) { return party[block].contents(); });
}

std::uint64_t End::word(Block block, std::size_t offset) {
  Bytes bytes = contents(block);
  return load_word(bytes, offset);
}

Key End::key(Block block) {
  return run([=](Party& party) { return party[block].region().key(); });
}

void End::discard(Block block) {
  run([=](Party& party) { party[block].discard(); });
}

void End::pause() {
  if (child_) return child_->stop();
  freeze_.emplace(party_->worker);
}

void End::resume() {
  if (child_) child_->resume();
  freeze_.reset();
}

void End::kill() {
  child_->kill();
  child_.reset();
}

}  // namespace weft::test
