"""The entry point of `weft.sglang`, which SGLang runs in each of its processes, whether or not its user wants Weft.

So it only adds a choice to one flag, and leaves the large imports until that is chosen.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from ._frameworks import Framework

SGLANG = Framework("weft.sglang", "SGLang", "1.0", package="sglang")
BACKEND = "weft"

# Every scheduler has imported this module by the time that it loads the plug-ins.
_CLASSES = "sglang.srt.disaggregation.utils"


def register() -> None:
    """Lets SGLang take `--disaggregation-transfer-backend weft`."""
    try:
        choices = SGLANG.load("sglang.srt.arg_groups.choices", "add_disagg_transfer_backend_choices")
        steps = SGLANG.load("sglang.srt.arg_groups.resolution_hooks", "register_resolution_hook")
    except ImportError:
        if any(word.rpartition("=")[2] == BACKEND for word in sys.argv[1:]):
            raise  # SGLang logs it, and then refuses the flag.
        return
    choices.add_disagg_transfer_backend_choices([BACKEND])
    try:
        hook_step = steps.register_resolution_hook("validate_removed_options")  # The first step of all.
    except ValueError:  # In an older SGLang, this step gets to name the version.
        hook_step = steps.register_resolution_hook("handle_pd_disaggregation")
    hook_step(_resolve_backend)
    if _CLASSES in sys.modules:
        _hook_classes()


def _resolve_backend(server_args: Any, previous: Callable[[Any], None]) -> None:
    """SGLang then allows and prepares all that it would for NIXL. The record keeps the user's own word as well."""
    if server_args.disaggregation_transfer_backend == BACKEND:
        from .sglang import _engine

        if server_args.use_ray:
            raise ValueError("With --use-ray, SGLang's schedulers load no plug-ins, and so cannot use Weft.")
        _engine.overrides.declare_resolution(server_args, "weft.sglang", disaggregation_transfer_backend="nixl")
        _hook_classes().apply_hooks()  # For a scheduler in this process.
    previous(server_args)


@functools.cache
def _hook_classes() -> Any:
    hooks = SGLANG.load("sglang.srt.plugins.hook_registry", "HookRegistry", "HookType")
    hooks.HookRegistry.register(f"{_CLASSES}.get_kv_class", _choose_class, hooks.HookType.AFTER)
    return hooks.HookRegistry


def _choose_class(chosen: type | None, *_: object, **__: object) -> type | None:
    """None leaves SGLang's choice as it is."""
    if chosen is None or chosen.__name__ != "NixlKVManager":
        return None
    try:
        server_args = SGLANG.load("sglang.srt.runtime_context").get_server_args()
    except ValueError:  # No server runs in this process.
        return None
    if server_args.disaggregation_transfer_backend != BACKEND:
        return None
    from .sglang import WeftKVManager

    return WeftKVManager
