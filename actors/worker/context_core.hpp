// What the copies of a context, and its workers, share.
#pragma once

#include "actors/metrics/trace_file.hpp"
#include "engine/memory/region_state.hpp"
#include "engine/settings/config.hpp"
#include "transports/api/gpu.hpp"
#include "transports/connect/authenticator.hpp"
#include "transports/connect/transport_list.hpp"

namespace weft::detail {

class ContextCore {
 public:
  ContextCore(const Settings& settings, const GpuSupport* support)
      : config(resolve_config(settings, transports.names())),
        hints(load_hints(config.hints_file)),
        gpu_support(support) {
    transports.open(config);
  }

  /// Declared ahead of `transports`, so that it outlives what they have opened.
  const std::shared_ptr<Domain> domain = std::make_shared<Domain>();
  TransportList transports;
  const Config config;
  const Authenticator authenticator{config};
  const HintTable hints;
  const GpuSupport* const gpu_support;  ///< Null without a driver.
  const std::unique_ptr<TraceFile> trace = config.trace.empty() ? nullptr : std::make_unique<TraceFile>(config);
};

inline ContextCore& checked(const std::shared_ptr<ContextCore>& core) {
  if (!core) Error{Errc::invalid_argument, "the context was moved from"}.raise();
  return *core;
}

/// The bytes of a caller's buffer that the processor has to read. Throws, naming the operation and the buffer's role.
Bytes host_bytes(const char* operation, const char* role, const ConstBuffer& buffer);

}  // namespace weft::detail
