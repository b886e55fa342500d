// `weft cp SOURCE... TARGET`: what the paths mean, and a connection for each source.
#include <fcntl.h>

#include <algorithm>
#include <filesystem>
#include <future>
#include <iostream>
#include <random>
#include <set>
#include <stdexcept>

#include "common/stop.hpp"
#include "cp/copy.hpp"
#include "cp/cp.hpp"

namespace weft::apps::cp {
namespace {

struct Location {
  std::string address;  ///< Empty: on this machine.
  std::string path;
};

/// As for scp, a colon before the first slash ends a host. Digits after it are a port.
Location locate(const std::string& text, std::uint16_t port) {
  const std::size_t colon = text.find(':', text.starts_with('[') ? text.find(']') : 0);
  if (colon == std::string::npos || text.find('/') < colon) return {"", text};
  const std::size_t end = std::min(text.find_first_not_of("0123456789", colon + 1), text.size());
  if (end > colon + 1 && (end == text.size() || text[end] == ':' || text[end] == '/')) {
    return {text.substr(0, end), text.substr(std::min(end + 1, text.size()))};
  }
  return {text.substr(0, colon + 1) + std::to_string(port), text.substr(colon + 1)};
}

/// What its copy is called in a folder. Empty for all of a served folder, whose name only the server knows.
std::string name_of(const Location& source) {
  const std::vector<std::string> parts = parts_of(source.path);
  if (!parts.empty() && is_plain_name(parts.back())) return parts.back();
  return source.address.empty() ? place_of(source.path).name : "";
}

class Copier {
 public:
  explicit Copier(const Flags& flags) : flags_(flags), to_(locate(flags.paths.back(), flags.port)) {
    if (flags.exact_target && flags.paths.size() > 2) throw std::invalid_argument{"-T takes one source"};
    if (to_.path.ends_with('/')) wishes_.naming = Naming::slash;
    if (flags.paths.size() > 2 || to_.path.ends_with("/.")) wishes_.naming = Naming::folder;
    if (flags.exact_target) wishes_.naming = Naming::exact;
    if (flags.replace) wishes_.replacing = Replacing::anything;
    if (flags.keep) wishes_.replacing = Replacing::nothing;
    for (std::size_t index = 0; flags.replace && index + 1 < flags.paths.size(); ++index) {
      const Location source = locate(flags.paths[index], flags.port);
      if (source.address.empty()) sources_.insert(identity_of(AT_FDCWD, source.path, 0));
    }
  }

  [[nodiscard]] std::string copy(const Location& from) {
    const std::string name = name_of(from);
    if (copied_.contains(name)) {
      throw std::runtime_error{"cannot copy " + in_quotes(from.path) + ": it would replace the " + in_quotes(name) +
                               " that was just copied"};
    }
    std::string line = from.address.empty() ? deliver(from.path, name) : fetch(from);
    if (!name.empty()) copied_.insert(name);
    return line;
  }

 private:
  using Part = std::function<std::string(const Link&)>;

  static std::string play(const Link& link, const Part& part) {
    std::string line;
    link.converse([&] { line = part(link); });
    return line;
  }

  [[nodiscard]] std::string ask(const std::string& address, const Request& request, const Part& part) const {
    return play({context_, worker_, get_unless_stopped(worker_.connect(address))}, [&](const Link& link) {
      link.open_with(request.to_letter(), flags_.quiet);
      return part(link);
    });
  }

  [[nodiscard]] bool goes_into_local_folder() const {
    std::error_code ignored;
    return !flags_.exact_target && std::filesystem::is_directory(to_.path, ignored);
  }

  /// A link that has the copy's name is what gets replaced, and never what it points to.
  [[nodiscard]] Place local_target() const { return place_of(to_.path, !goes_into_local_folder()); }

  void require_outside(const std::string& path, const std::string& name) const {
    const std::filesystem::path source = whole_path(path);
    const std::filesystem::path target =
        goes_into_local_folder() ? whole_path(to_.path) / name : whole_path(to_.path, true);
    if (std::ranges::mismatch(source, target).in1 != source.end()) return;
    throw std::runtime_error{"cannot copy " + in_quotes(path) + (source == target ? " onto itself" : " into itself")};
  }

  [[nodiscard]] std::string deliver(const std::string& path, const std::string& name) const {
    Source source{place_of(path), name, flags_.follow_links, sources_};
    if (to_.address.empty()) {
      require_outside(path, name);
      return copy_here(source);
    }
    return ask(to_.address, {false, to_.path, wishes_},
               [&](const Link& link) { return send_copy(link, source, flags_.quiet); });
  }

  [[nodiscard]] std::string fetch(const Location& from) const {
    if (!to_.address.empty()) throw std::invalid_argument{"the source or the target must be on this machine"};
    if (flags_.follow_links) throw std::invalid_argument{"-L needs a source on this machine: a server follows no link"};
    Place place = local_target();
    return ask(from.address, {true, from.path, {}},
               [&](const Link& link) { return receive_copy(link, std::move(place), wishes_, flags_.quiet); });
  }

  /// The worker connects to itself. Anyone may connect meanwhile, so our end is known by a tag that nobody can guess.
  std::string copy_here(Source& source) const {
    Place place = local_target();
    const Listener listener = worker_.listen();
    const Link sending{context_, worker_, get_unless_stopped(worker_.connect(listener.address()))};
    std::random_device random;
    const Tag ours{std::uint64_t{random()} << 32 | random()};
    sending.peer.send(ours, {}).get();
    const Link receiving{context_, worker_, get_unless_stopped(worker_.receive(ours)).source};

    // Each side's own error is kept, for the other would only quote it.
    Result<std::string> sent{""};
    const auto sender = std::async(std::launch::async, [&] {
      sent = attempt([&] { return send_copy(sending, source, true); });
      sending.peer.close();
    });
    Result<std::string> received =
        attempt([&] { return receive_copy(receiving, std::move(place), wishes_, flags_.quiet); });
    receiving.peer.close();
    sender.wait();
    return (received.error() == Errc::closed ? std::move(sent) : std::move(received)).value();
  }

  const Flags& flags_;
  Location to_;
  Wishes wishes_;
  std::set<std::uint64_t> sources_;
  std::set<std::string> copied_;  // Names in the target folder.
  Context context_;
  Worker worker_{context_};
};

int copy_all(const Flags& flags) {
  if (flags.paths.size() < 2) throw std::invalid_argument{"name a source and a target, or give --serve (see --help)"};
  Copier copier{flags};
  int status = 0;
  for (std::size_t index = 0; index + 1 < flags.paths.size() && !stop_requested(); ++index) {
    const Result<std::string> line = attempt([&] { return copier.copy(locate(flags.paths[index], flags.port)); });
    if (!line) {
      std::cerr << "weft: " << printable(line.message()) << '\n';
      status = 1;
    } else if (!flags.quiet) {
      std::cout << *line << '\n' << std::flush;
    }
  }
  return status;
}

}  // namespace

int run(const Flags& flags) {
  catch_stop_signals();
  if (!flags.serve.empty()) {
    serve(flags);
    return 0;
  }
  const int status = copy_all(flags);
  pass_on_stop_signal();
  return status;
}

}  // namespace weft::apps::cp
