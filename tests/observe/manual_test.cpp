// The examples of docs/observing.md, word for word.
#include <gmock/gmock.h>

#include <sstream>

#include "support/wait.hpp"

namespace weft::test {
namespace {

TEST(ObservingPage, ItsExamplesRun) {
  std::ostringstream out;
  const Context context{{{"log", "info"}}};
  context.on_log([&out](weft::LogLevel level, std::string_view text) {
    out << (level <= weft::LogLevel::warning ? "! " : "  ") << text << '\n';
  });
  const Worker worker{context, Mode::inline_progress};
  const Listener listener = worker.listen();
  const Endpoint peer = must(worker.connect(listener.address()));
  must(peer.send(Tag{1}, {}));

  for (const weft::OperationMetrics& row : peer.metrics().operations) {
    out << row.kind << " by " << row.protocol << " on " << row.lane << ": " << row.operations << " done, " << row.errors
        << " failed, p99 " << row.latency.percentile(99).count() << " ns\n";
  }
  const std::string page = weft::prometheus_text(worker.metrics(), {{"service", "store"}});

  EXPECT_THAT(out.str(),
              ::testing::ContainsRegex("  connected to .*send by eager on shm: 1 done, 0 failed, p99 [1-9]"));
  EXPECT_THAT(page, ::testing::HasSubstr("weft_operations_total{service=\"store\",kind=\"send\""));
}

}  // namespace
}  // namespace weft::test
