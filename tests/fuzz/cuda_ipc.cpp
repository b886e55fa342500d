// Fuzzes both ends of cuda_ipc's socket and shared page, on the simulated driver. A real exporter answers a real
// importer, and the input changes their messages on the way, and the page between them.
#include <dlfcn.h>
#include <weft/weft.hpp>

#include "actors/worker/context_core.hpp"
#include "device/ipc/exporter.hpp"
#include "device/ipc/importer.hpp"
#include "engine/support/text.hpp"
#include "fuzz/target.hpp"
#include "transports/local/unix_socket.hpp"

namespace weft::fuzz {
namespace {

using namespace detail;
using namespace detail::cuda;

/// A key to each kind of memory that one process can map from itself.
struct Owner {
  Owner() {
    require(::dlopen(WEFT_SIMULATED_CUDA, RTLD_NOW) != nullptr && why_no_driver().empty(),
            "the simulated driver loads");
    check(driver().cuInit(0), "start CUDA");
    context.emplace();
    memory = Gpus::get()->allocate_shareable(0, 2 * huge_page);
    regions = {context->register_memory({memory->base, memory->size}), context->allocate(64 * kib)};
  }
  [[nodiscard]] Domain& domain() const { return *Internals::core(*context)->domain; }

  std::optional<Context> context;
  std::shared_ptr<const GpuAllocation> memory;
  std::array<Region, 2> regions;
};

/// A step's first byte. The second chooses a key, and the rest is a list of changes: a place, and a byte to put there.
enum class Step : std::uint8_t { change_request, change_answer, drop_descriptor, change_page, count };

class Ends : Immovable {
 public:
  explicit Ends(const Owner& owner) : owner_(owner) {
    const local::LinkParameters parameters{
        concat("weft-fuzz-", random_value<std::uint64_t>()), "", {}, sizeof(SharedEnd::Both)};
    local::UnixListener listener{parameters};
    near_ = std::make_shared<local::PeerLink>(local::PeerLink::connect(parameters, owner.domain()));
    far_ = std::make_shared<local::PeerLink>(listener.accept(owner.domain()));
    near_->complete(parameters);
    table_ = std::make_shared<ExportTable>(far_);
    watch_.emplace(loop_, far_->socket(), Callback::to<&Ends::ignore>(this));
    exporter_.emplace(owner.domain(), *far_, *watch_, [this] { return table_; });
    importer_.emplace(near_, [this](const IpcMessage& request) { request_ = request; });
  }

  void take(Step step, std::uint8_t choice, Bytes changes) {
    const Handle key = decode_key(owner_.regions[choice % 2].key()).handle;
    const KeyView view = near_->their_keys().view_of(key);
    static_cast<void>(importer_->reach(key, view, 0));
    if (step == Step::change_request) change(request_, changes);
    exporter_->on_request(request_);
    DriverThread::exporting().await_idle();
    exporter_->flush();
    pass_answers(step, changes);
    if (step == Step::change_page) change_page(view.allocation, changes);

    const GpuAccess access = importer_->reach(key, view, 0);
    require(!access.is_mapped() ||
                (access.view.mapped >= access.import->data() && fits(view.offset, view.size, access.import->size())),
            "a mapped key lies inside its mapping");
  }

 private:
  void ignore() {}

  template <class Target>
  static void change(Target& target, Bytes changes) {
    for (std::array<std::byte, 2> each{}; take_front(changes, each);)
      reinterpret_cast<std::byte*>(&target)[std::to_integer<std::size_t>(each[0]) % sizeof target] = each[1];
  }

  void pass_answers(Step step, Bytes changes) {
    for (IpcMessage message;;) {
      local::Received received =
          local::receive_message(near_->socket(), std::as_writable_bytes(std::span{&message, 1}));
      if (received.status != local::Received::Status::message) break;
      if (message.kind == IpcMessage::Kind::board) continue;
      const auto is_it = [&](const Region& region) { return decode_key(region.key()).handle == message.key; };
      require(message.kind != IpcMessage::Kind::piece || std::ranges::any_of(owner_.regions, is_it),
              "memory is given only for its key");
      if (step == Step::change_answer) change(message, changes);
      importer_->on(message, step == Step::drop_descriptor ? Fd{} : std::move(received.descriptors[0]));
    }
    DriverThread::mapping().await_idle();
  }

  void change_page(std::uint64_t allocation, Bytes changes) {
    std::array<std::uint64_t, 8> words{1, allocation, 0, 64, 1, allocation, 0, 0};
    change(words, changes);
    MonitorPage& asker = MonitorPage::mine(*near_);
    asker.checks_asked = words[0];
    asker.checks[0].allocation = words[1];
    asker.checks[0].offset = words[2];
    asker.checks[0].size = words[3];
    asker.unmaps_taken = words[7];
    table_->sweep();
    table_->answer_checks();
    MonitorPage& teller = MonitorPage::mine(*far_);
    teller.unmaps_asked = words[4];
    teller.unmaps[0].allocation = words[5];
    teller.unmaps[0].is_freed = words[6];
    importer_->take_unmap_requests();
    importer_->sweep();
  }

  const Owner& owner_;
  EventLoop loop_;
  std::shared_ptr<local::PeerLink> near_;
  std::shared_ptr<local::PeerLink> far_;
  std::shared_ptr<ExportTable> table_;
  std::optional<Watch> watch_;
  std::optional<Exporter> exporter_;
  std::optional<Importer> importer_;
  IpcMessage request_;
};

}  // namespace

void try_input(Bytes input) {
  const Owner& owner = process_wide<Owner>();
  {
    Ends ends{owner};
    for (Bytes changes : steps_in(input, 8)) {
      if (std::array<std::uint8_t, 2> head{}; take_front(changes, head))
        ends.take(static_cast<Step>(head[0] % static_cast<unsigned>(Step::count)), head[1], changes);
    }
  }
  DriverThread::unmapping().await_idle();
}

std::vector<std::string> seeds() {
  std::vector<std::string> all;
  for (char step = 0; step < static_cast<char>(Step::count); ++step) {
    for (const char key : {'\0', '\1'}) {
      const std::string plain{step, key};
      all.push_back(std::string{plain}.append(step_mark).append(plain));
      all.push_back(plain + std::string{static_cast<char>(offsetof(IpcMessage, size) + 3), '\1'});
    }
  }
  return all;
}

}  // namespace weft::fuzz
