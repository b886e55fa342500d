"""`weft.sglang` without SGLang, and on stand-ins for unsuitable ones. `./run sglang` tests the real engine."""

import importlib.metadata
import runpy
import threading
from pathlib import Path

import pytest
import weft
from test_vllm_connector import install

OLD = {"sglang/__init__.py": '__version__ = "0.4.9"', "sglang/srt/server_args.py": ""}
# It has the hooks, and another NIXL back end.
RECENT = {
    "sglang/__init__.py": '__version__ = "0.5.23"',
    "sglang/srt/arg_groups/choices.py": "choices = ['nixl']; add_disagg_transfer_backend_choices = choices.extend",
    "sglang/srt/arg_groups/resolution_hooks.py": """
        hooks = []

        def register_resolution_hook(step):
            if step != "handle_pd_disaggregation":
                raise ValueError(step)
            return hooks.append
    """,
}
LOAD = """
import importlib.metadata, sys, types
sys.path.insert(0, sys.argv[1])
try:
    importlib.metadata.entry_points(group="sglang.srt.plugins")["weft"].load()()
    {}
except ImportError as error:
    print(error)
"""
RESOLVE = """from sglang.srt.arg_groups.resolution_hooks import hooks
    hooks[0](types.SimpleNamespace(disaggregation_transfer_backend=sys.argv[2]), lambda _: print("resolved"))
    print(sys.modules["sglang.srt.arg_groups.choices"].choices, {"numpy", "weft.sglang"} & set(sys.modules))"""


def import_error(run, setup):
    return run(f"import sys; {setup}\ntry:\n    import weft.sglang\nexcept ImportError as error:\n    print(error)")


def test_the_package_has_the_entry_point():
    assert "weft" in importlib.metadata.entry_points(group="sglang.srt.plugins").names


def test_a_missing_sglang_is_named(run):
    assert "no SGLang is installed" in import_error(run, "sys.modules.update(sglang=None, numpy=None)")


def test_a_wrong_sglang_is_named(run, tmp_path):
    error = import_error(run, f"sys.path.insert(0, {str(install(tmp_path, OLD))!r})")
    assert "written for SGLang 1.0. The SGLang here, 0.4.9, lacks" in error


def test_an_sglang_without_hooks_hears_of_weft_only_if_its_user_asks(run, tmp_path):
    program, folder, flag = LOAD.format("pass"), install(tmp_path, OLD), "--disaggregation-transfer-backend"
    assert run(program, folder, flag, "nixl") == ""
    assert "The SGLang here, 0.4.9" in run(program, folder, flag, "weft")
    assert "The SGLang here, 0.4.9" in run(program, folder, f"{flag}=weft")


def test_an_sglang_with_another_backend_is_named_when_weft_is_chosen(run, tmp_path):
    program, folder = LOAD.format(RESOLVE), install(tmp_path, RECENT)
    assert run(program, folder, "nixl") == "resolved\n['nixl', 'weft'] set()\n"
    assert "The SGLang here, 0.5.23" in run(program, folder, "weft")


@pytest.fixture
def links():
    """The file needs no SGLang, but its package does."""
    return runpy.run_path(str(Path(weft.__file__).parent / "sglang/_links.py"))


def test_a_link_reports_each_failure_and_keeps_trying(links):
    outcomes, is_connected = ["no secret", "no route", None, None], [False]

    def connect():
        if outcome := outcomes.pop(0):
            raise OSError(outcome)
        is_connected[0] = True

    link = links["Link"]("a peer", connect, lambda: is_connected[0])
    failures = set(iter(link.failure, None))
    assert {"Weft cannot serve a peer: no secret", "Weft cannot serve a peer: no route"} >= failures
    assert (link.failure(), outcomes) == (None, [None])
    is_connected[0] = False
    assert (link.failure(), outcomes) == (None, [])


def test_a_peer_that_keeps_an_attempt_waiting_holds_nobody_up(links):
    attempts, may_end = [], threading.Event()

    def connect():
        attempts.append(None)
        if len(attempts) > 1:
            may_end.wait()
        raise OSError("silent")

    link = links["Link"]("a peer", connect, lambda: False)
    assert {link.failure() for _ in range(100)} == {"Weft cannot serve a peer: silent"}
    assert len(attempts) <= 2
    may_end.set()
