// A context's transports: one of each that is registered.
#pragma once

#include "transports/api/transport.hpp"

namespace weft::detail {

class TransportList {
 public:
  TransportList();

  /// The words that WEFT_TRANSPORTS accepts.
  [[nodiscard]] std::vector<std::string> names() const;
  /// Opens those that the settings allow. Throws `Errc::invalid_setting` for settings that are well-formed, but name
  /// nothing that exists on this machine.
  void open(const Config& config);

  [[nodiscard]] std::vector<WorkerTransport> open_worker(EventLoop& loop) const;
  [[nodiscard]] bool has_silent_atomics() const noexcept {
    return std::ranges::any_of(transports_, &Transport::has_silent_atomics);
  }
  /// In the order of `names`.
  [[nodiscard]] std::vector<TransportSurvey> survey(const Config& config, const HintTable& hints) const;

 private:
  void require_frame_transport(const Config& config) const;

  std::vector<std::unique_ptr<Transport>> transports_;
};

}  // namespace weft::detail
