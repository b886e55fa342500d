// Which side needs which memory, and how payloads are verified.
#include "perf/workload.hpp"

#include "common/conversation.hpp"
#include "common/pattern.hpp"

namespace weft::apps::perf {
namespace {

std::uint64_t seed(std::uint64_t iteration, std::size_t element, std::size_t poster) {
  return scramble(iteration) + poster * Plan::max_elements + element;
}

}  // namespace

Workload::Workload(Link& link, const Plan& run)
    : link_(link), run_(run), ping_pong_(run.ping_pong()), in_flight_(run.window) {
  const Role sender = run.test().operation == Operation::get ? Role::server : Role::client;
  const auto allocate = [&](bool on_gpu) {
    const auto id = static_cast<int>(link.role() == Role::client ? run.client_gpu : run.server_gpu);
    if (on_gpu && !gpu_) gpu_ = run.from_kernel ? open_gpu(id) : open_gpu_memory(id);
    return std::make_unique<Buffers>(link.context(), run, link.role(), on_gpu ? gpu_.get() : nullptr);
  };
  if (ping_pong_ || link.role() == sender) source_ = allocate(run.source_on_gpu);
  if (ping_pong_ || link.role() != sender) target_ = allocate(run.target_on_gpu);
}

void Workload::fill_source(std::uint64_t iteration) const {
  for (std::size_t poster = 0; poster < run_.posters(); ++poster) {
    for (std::size_t element = 0; element < run_.sizes.size(); ++element) {
      write_pattern(source_->element(iteration, element, poster), seed(iteration, element, poster));
    }
  }
  source_->store(iteration);
}

void Workload::verify_target(std::uint64_t iteration) {
  target_->load(iteration);
  for (std::size_t poster = 0; poster < run_.posters(); ++poster) {
    for (std::size_t element = 0; element < run_.sizes.size(); ++element) {
      verify_element(iteration, element, target_->element(iteration, element, poster), poster);
    }
  }
}

void Workload::prepare_round(Iterations round) const {
  for (std::uint64_t iteration = round.first; iteration < round.end; ++iteration) prepare(iteration);
}

void Workload::verify_round(Iterations round) {
  for (std::uint64_t iteration = round.first; iteration < round.end; ++iteration) verify_target(iteration);
}

void Workload::verify_element(std::uint64_t iteration, std::size_t element, std::span<const std::byte> bytes,
                              std::size_t poster) {
  if (const auto wrong = first_wrong_byte(bytes, seed(iteration, element, poster))) {
    std::string whole = run_.list ? "element " + std::to_string(element) : "the payload";
    if (run_.from_kernel) whole += " of poster " + std::to_string(poster);
    note_fault(iteration, "byte " + std::to_string(*wrong) + " of " + whole + " is not what was sent");
  }
}

void Workload::verify_number(std::uint64_t iteration, const char* what, std::uint64_t found, std::uint64_t expected) {
  if (found == expected) return;
  note_fault(iteration, std::string{what} + " is " + std::to_string(found) + ", not " + std::to_string(expected));
}

void Workload::note_fault(std::uint64_t iteration, const std::string& what) {
  if (fault_.empty()) fault_ = "--verify failed in iteration " + std::to_string(iteration) + ": " + what;
}

void Workload::pass_turn() const { tell(link_.peer()); }

void Workload::await_turn() const { hear(link_.worker(), link_.peer()); }

std::unique_ptr<Workload> make_workload(Link& link, const Plan& run) {
  if (run.from_kernel) return make_from_kernel(link, run);
  switch (run.test().operation) {
    case Operation::tag:
    case Operation::tag_sync:
      return make_tagged(link, run);
    case Operation::active:
      return make_active(link, run);
    case Operation::put:
    case Operation::get:
      return make_put_or_get(link, run);
    default:
      return make_atomic(link, run);
  }
}

}  // namespace weft::apps::perf
