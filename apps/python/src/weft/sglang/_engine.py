"""The parts of SGLang that the manager builds on."""

from .._sglang_plugin import SGLANG

_DISAGGREGATION = "sglang.srt.disaggregation"
# Those that the manager overrides or calls. An SGLang that had renamed one would pass Weft by without a word.
_METHODS = (
    "_add_remote_peer",
    "_await_handles",
    "_import_peer",
    "_prepare_payload_xfer",
    "_prepare_state_xfer",
    "_reload_invalidated_peers",
    "conclude_failure",
    "init_engine",
    "register_to_bootstrap",
    "transfer_worker",
)

transport = SGLANG.load(f"{_DISAGGREGATION}.nixl.transport", "NixlTransport.reload")
nixl = SGLANG.load(f"{_DISAGGREGATION}.nixl.conn", "KVPoll", *(f"NixlKVManager.{name}" for name in _METHODS))
envs = SGLANG.load("sglang.srt.environ", "envs.SGLANG_DISAGGREGATION_NIXL_BACKEND_PARAMS").envs
overrides = SGLANG.load("sglang.srt.arg_groups.overrides", "declare_resolution")
cards = SGLANG.load("sglang.srt.distributed.device_communicators.mooncake_transfer_engine", "get_ib_devices_for_gpu")
