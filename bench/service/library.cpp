// The seven kinds of work, for any library.
#include "service/backend.hpp"

#include <algorithm>

namespace weft::bench {

template <class Post>
void Library::keep_in_flight(std::size_t window, std::size_t count, Post post) {
  for (std::size_t index = 0, slot = 0; index < count + window; ++index, slot = slot + 1 == window ? 0 : slot + 1) {
    if (index >= window) wait(slot);
    if (index < count) post(slot, index);
  }
}

void Library::exchange(Pieces pieces) {
  for (std::size_t index = 0; index < pieces.size(); index += 2) {
    const Piece &request = pieces[index], &reply = pieces[index + 1];
    if (is_near()) {
      send(0, source(request));
      receive(1, target(reply));
      wait(0);
    } else {
      receive(0, target(request));
      wait(0);
      send(1, source(reply));
    }
    wait(1);
  }
}

void Library::tell_of_the_end(bool is_teller) {
  is_teller ? send(0, word_) : receive(0, word_);
  wait(0);
}

void Library::run(const Work& work, Pieces pieces) {
  constexpr std::size_t pages_in_list = 64, lists_in_flight = 4;
  if (work.shape == Shape::exchange) return exchange(pieces);
  if (work.shape == Shape::stream) {
    keep_in_flight(slots, pieces.size(), [&](std::size_t slot, std::size_t index) {
      is_near() ? send(slot, source(pieces[index])) : receive(slot, target(pieces[index]));
    });
    return tell_of_the_end(!is_near());
  }
  if (is_near() && work.shape == Shape::reads) {
    keep_in_flight(slots, pieces.size(), [&](std::size_t slot, std::size_t index) { read(slot, pieces[index]); });
  } else if (is_near()) {
    const std::size_t lists = (pieces.size() + pages_in_list - 1) / pages_in_list;
    keep_in_flight(lists_in_flight, lists, [&](std::size_t slot, std::size_t index) {
      const Pieces rest = pieces.subspan(index * pages_in_list);
      put(slot, rest.first(std::min(rest.size(), pages_in_list)));
    });
  }
  tell_of_the_end(is_near());
}

}  // namespace weft::bench
