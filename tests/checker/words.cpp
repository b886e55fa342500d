// A call reads as "#12 (peer-1: put, pages, blocks 3 7, key #5, note)".
#include "checker/words.hpp"

namespace weft::checker {
namespace {

const char* word_for(auto choice, std::initializer_list<const char*> words) {
  return words.begin()[static_cast<std::size_t>(choice)];
}

}  // namespace

std::string_view name_of(NodeIndex node) { return word_for(node, {"owner", "peer-1", "peer-2", "peer-3"}); }

std::string_view message_of(const Report& report) { return {report.message.data(), report.message.size()}; }

void describe(std::ostream& stream, const Call& call) {
  stream << '#' << +call.number << " (" << name_of(call.node) << ": "
         << word_for(call.verb, {"share counters", "renew", "grant", "revoke", "write", "look", "await counter", "cut",
                                 "connect", "put", "read", "notify", "flush", "cancel", "audit", "idle"});
  if (call.subject != 0) stream << " of #" << +call.subject;
  if (call.is_move() || call.verb == Verb::grant) stream << ", " << word_for(call.form, {"single", "list", "pages"});
  if (call.verb == Verb::connect) stream << " after a " << word_for(call.leaving, {"close", "cut", "drop"});
  if (call.verb == Verb::renew)
    stream << ", " << word_for(call.memory, {"heap", "allocated", "GPU", "virtual GPU", "GPU pool"}) << " memory";
  if (!call.blocks.empty() && call.blocks.size() != pool_blocks) {
    stream << ", blocks";
    for (const std::size_t block : call.blocks) stream << ' ' << block;
  }
  if (call.key != 0) stream << ", key #" << +call.key;
  stream << word_for(call.signal, {"", ", counter", ", note"}) << (call.must_be_visible ? ", until visible" : "");
  if (call.timeout != Duration{}) stream << ", within " << call.timeout.count() << " ns";
  if (call.stop_after != Duration{}) stream << ", stops after " << call.stop_after.count() << " ns";
  stream << ')';
}

void describe(std::ostream& stream, const Report& report) {
  const char* outcome = report.failure == no_failure ? " is done" : " fails: ";
  stream << "  #" << +report.number << word_for(report.kind, {outcome, " signals", " is spoiled", " breaks: "})
         << message_of(report);
  for (std::size_t block = 0; block < pool_blocks; ++block) {
    if (report.seen.at(block).any()) describe(stream << "; " << block << ": ", report.seen.at(block));
  }
}

void describe(std::ostream& stream, const Stamps& stamps) {
  constexpr std::size_t most_shown = 8;
  if (stamps.count() > most_shown) return describe(stream, "noise");
  for (std::size_t number = 0; number < stamps.size(); ++number) {
    if (stamps[number]) stream << '#' << number;
  }
}

}  // namespace weft::checker
