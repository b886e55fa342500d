// Which side needs which memory, and how payloads are verified.
#include "perf/workload.hpp"

#include "common/conversation.hpp"
#include "common/pattern.hpp"

namespace weft::apps::perf {
namespace {

std::uint64_t seed(std::uint64_t iteration, std::size_t element) { return scramble(iteration) + element; }

}  // namespace

Workload::Workload(Link& link, const Plan& run)
    : link_(link), run_(run), ping_pong_(run.ping_pong()), in_flight_(run.window) {
  const Role sender = run.test().operation == Operation::get ? Role::server : Role::client;
  const auto allocate = [&] { return std::make_unique<Buffers>(link.context(), run, link.role()); };
  if (ping_pong_ || link.role() == sender) source_ = allocate();
  if (ping_pong_ || link.role() != sender) target_ = allocate();
}

void Workload::fill_source(std::uint64_t iteration) const {
  for (std::size_t element = 0; element < run_.sizes.size(); ++element) {
    write_pattern(source_->element(iteration, element), seed(iteration, element));
  }
}

void Workload::verify_target(std::uint64_t iteration) {
  for (std::size_t element = 0; element < run_.sizes.size(); ++element) {
    verify_element(iteration, element, target_->element(iteration, element));
  }
}

void Workload::verify_element(std::uint64_t iteration, std::size_t element, std::span<const std::byte> bytes) {
  if (const auto wrong = first_wrong_byte(bytes, seed(iteration, element))) {
    const std::string whole = run_.list ? "element " + std::to_string(element) : "the payload";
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
