// A mock peer on a lane that carries only frames. Each frame is a heap block of its own, in both directions, so that
// AddressSanitizer sees a step past its end, which a ring or a socket's buffer would hide.
#pragma once

#include "support/made_up_connection.hpp"
#include "transports/tcp/routes.hpp"
#include "wire/mock_peer.hpp"

namespace weft::fuzz {

class BareMock final : public test::MockPeer {
 public:
  BareMock(const Worker& worker, const Context& own) : MockPeer(worker) {
    join(own, [&](Lanes& lanes, const detail::Environment& environment) {
      lanes.push_back(std::make_unique<BareLane>(environment.loop, link_));
    });
  }
  ~BareMock() override { link_->has_hung_up = true; }

  void send(detail::Bytes frame) override { link_->to_worker.emplace_back(frame.begin(), frame.end()); }
  void send_to_lane(detail::Bytes bytes) override { send(bytes); }
  void listen() override {
    for (test::Wire& frame : std::exchange(link_->to_mock, {})) frames.push_back(std::move(frame));
  }

 private:
  struct Link {
    std::deque<test::Wire> to_worker;
    std::deque<test::Wire> to_mock;
    bool has_hung_up = false;
  };

  class BareLane final : public detail::Lane, public detail::FrameChannel, detail::Poller {
   public:
    BareLane(detail::EventLoop& loop, std::shared_ptr<Link> link) : Poller(loop), link_(std::move(link)) {
      capabilities_ = detail::tcp::describe();
    }
    void start(detail::LaneSink& sink) override {
      sink_ = &sink;
      activate();
    }
    std::byte* reserve(std::size_t size) override {
      wants_room_ = link_->to_mock.size() == 4;
      return wants_room_ ? nullptr : link_->to_mock.emplace_back(size).data();
    }
    std::uint64_t commit(detail::Urgency /*urgency*/) override { return 0; }
    void post(detail::Chunk& /*chunk*/) override { std::abort(); }  // It has no routes.
    bool abandon(detail::Chunk& /*chunk*/) override { std::abort(); }
    void close() override { is_closing_ = true; }

   private:
    bool poll() override {
      if (is_closing_) {
        park();
        sink_->on_closed();
      } else if (!link_->to_worker.empty()) {
        sink_->on_frame(link_->to_worker.front());
        link_->to_worker.pop_front();
      } else if (link_->has_hung_up) {
        sink_->on_lost({Errc::peer_lost, "it hung up"});
      } else if (link_->to_mock.empty() && std::exchange(wants_room_, false)) {
        sink_->on_room();
      } else {
        return false;
      }
      return true;
    }
    WakeUp arm() override {
      activate();  // Nothing would wake it.
      return WakeUp::racy;
    }

    std::shared_ptr<Link> link_;
    detail::LaneSink* sink_ = nullptr;
    bool wants_room_ = false;
    bool is_closing_ = false;
  };

  std::shared_ptr<Link> link_ = std::make_shared<Link>();
};

}  // namespace weft::fuzz
