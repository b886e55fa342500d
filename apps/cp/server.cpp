// `weft cp --serve`: a thread for each copy, which does the disk's work, and one worker for all.
#include <fcntl.h>

#include <filesystem>
#include <future>
#include <iostream>
#include <list>
#include <mutex>
#include <thread>

#include "common/stop.hpp"
#include "cp/copy.hpp"
#include "cp/cp.hpp"

namespace weft::apps::cp {
namespace {

constexpr std::size_t max_copies = 64;  // At once. Further clients wait.
constexpr std::chrono::seconds time_to_ask{30};

struct Served {
  File folder;
  std::string name;
};

/// Gives a line that tells what was done, or nothing for a visitor that asks for nothing, such as `weft info`.
std::string serve_copy(const Link& link, const Served& served) {
  std::string line;
  link.converse([&] {
    Result<Letter> letter = attempt([&] { return link.receive(time_to_ask); });
    if (letter.error() == Errc::closed) return;
    const Request request = Request::from_letter(std::move(letter).value());
    Place place = place_beneath(*served.folder, request.path);
    if (request.fetches) {
      const std::string name = place.name == "." ? served.name : place.name;
      Source source{std::move(place), name, false};
      send_copy(link, source, true);
      line = "fetched " + in_quotes(request.path);
    } else {
      line = receive_copy(link, std::move(place), request.wishes, true);
    }
  });
  return line.empty() ? line : link.peer.name() + ": " + line + '\n';
}

}  // namespace

void serve(const Flags& flags) {
  const Served served{
      File{checked(open(flags.serve.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC), "serve", flags.serve)},
      place_of(flags.serve).name};
  Workshop::sweep(*served.folder);
  const Context context;
  const Worker worker{context};
  const Listener listener = worker.listen(flags.listen);
  std::mutex output;
  const auto print = [&](std::ostream& stream, const std::string& line) {
    const std::scoped_lock lock{output};
    if (&stream == &std::cerr || !flags.quiet) stream << line << std::flush;
  };
  std::cout << "Serving " << in_quotes(flags.serve) << " on " << listener.address() << '\n' << std::flush;
  const auto link_to = [&](Endpoint peer) {
    return Link{context, worker, std::move(peer), std::chrono::duration<double>{flags.patience_s}};
  };
  if (flags.once) {
    std::string line;
    while (line.empty()) line = serve_copy(link_to(get_unless_stopped(listener.accept())), served);
    return print(std::cout, line);
  }

  const auto attend = [&](const Link& link) {
    const Result<std::string> line = attempt([&] { return serve_copy(link, served); });
    if (line) return print(std::cout, *line);
    print(std::cerr, "weft: " + link.peer.name() + ": " + line.message() + '\n');
  };
  std::list<std::future<void>> copies;  // Destroying one waits for its thread.
  Future<Endpoint> next = listener.accept();
  for (bool is_told = false; !stop_requested();) {
    copies.remove_if([](auto& copy) { return copy.wait_for(std::chrono::seconds{0}) == std::future_status::ready; });
    if (copies.size() >= max_copies) {
      if (next.ready() && !std::exchange(is_told, true))
        print(std::cerr, "weft: " + std::to_string(max_copies) + " copies are running, so further clients wait\n");
      std::this_thread::sleep_for(stop_check_interval);
    } else if (!next.wait_for(stop_check_interval)) {
      is_told = false;
    } else {
      const Link link = link_to(std::exchange(next, listener.accept()).get());
      try {
        copies.push_back(std::async(std::launch::async, attend, link));
      } catch (const std::system_error& error) {
        print(std::cerr, "weft: cannot start a thread (" + error.code().message() + "), so further clients wait\n");
        attend(link);
      }
    }
  }
}

}  // namespace weft::apps::cp
