// The messages of a cuda_ipc lane, on the machine's driver or the simulated one.
#include "device/ipc/ipc_message.hpp"
#include "transports/local/unix_socket.hpp"
#include "wire/target.hpp"

namespace weft::test {
namespace {

using detail::cuda::IpcMessage;

class BadIpcMessages : public WireTarget {
 protected:
  void SetUp() override {
    if (core_of(worker).environment().gpu_support == nullptr) GTEST_SKIP() << "there is no CUDA driver";
  }
};

TEST_F(BadIpcMessages, EndTheirConnection) {
  struct Case {
    Wire message;
    unsigned count;
    std::string words;
  };
  for (const Case& bad :
       std::vector<Case>{{filler(sizeof(IpcMessage) - 1, 0), 1, "a message that is cut short"},
                         {filler(sizeof(IpcMessage)), 1, "of an unknown kind"},
                         {wire(IpcMessage{.kind = IpcMessage::Kind::request}), 100'000, "more answers unread"}}) {
    ShmMock mock{worker, mocks, ShmMock::Gpus::shared};
    const auto offend = [&] {
      for (unsigned sent = 0; sent < bad.count && !mock.is_cut_off(); ++sent)
        mock.send_letter(*mock.gpu_link, bad.message);
    };
    expect_cut_off(mock, offend, bad.words);
  }
}

TEST_F(BadIpcMessages, ADelegatedChunkIsCheckedAgainstItsKey) {
  using detail::Answer, detail::Delegated, detail::DelegatedExtent, detail::Refusal;
  ShmMock mock{worker, mocks, ShmMock::Gpus::shared};
  const detail::Handle key = handle_in(pool.key());
  mock.send(wire(Delegated{.key = {UINT32_MAX, 1, 0}}, DelegatedExtent{0, 0, 8}));
  EXPECT_EQ(mock.await<Answer>().refusal, Refusal::gone);
  mock.send(wire(Delegated{.key = key}, DelegatedExtent{UINT64_MAX - 3, 0, 8}));
  EXPECT_EQ(mock.await<Answer>().refusal, Refusal::out_of_bounds);
  mock.send(wire(Delegated{.key = key}, DelegatedExtent{0, 0, 8}));
  EXPECT_EQ(mock.await<Answer>().value, Delegated::declined) << "no GPU reaches that memory";
  expect_cut_off(mock, [&] { mock.send(wire(Delegated{.key = key}, DelegatedExtent{0, 0, 0})); }, "delegated a chunk");
}

TEST_F(BadIpcMessages, GetNoHostMemoryAndNoneWithoutAKey) {
  ShmMock mock{worker, mocks, ShmMock::Gpus::shared};
  for (const detail::Handle& key : {detail::Handle{UINT32_MAX, 1, 0}, handle_in(pool.key())}) {
    mock.send_letter(*mock.gpu_link, wire(IpcMessage{.kind = IpcMessage::Kind::request, .key = key}));
    IpcMessage answer;
    while (answer.kind == IpcMessage::Kind::board) {
      worker.progress();
      detail::local::receive_message(mock.gpu_link->socket(), std::as_writable_bytes(std::span{&answer, 1}));
    }
    EXPECT_EQ(answer.kind, IpcMessage::Kind::refusal);
  }
}

}  // namespace
}  // namespace weft::test
