"""SGLang's own loader finds the plug-in, and its own parser takes the flag."""

import importlib.util

import pytest
from scenario import Model, requests_of
from servers import ProcessFailed, serve


def test_these_tests_run_without_nixl():
    assert importlib.util.find_spec("nixl") is None


def test_the_flag_chooses_weft(start):
    assert start("decode", None).launcher.call("manager_class") == "WeftKVManager"


@pytest.mark.parametrize(("backend", "manager"), [("nixl", "NixlKVManager"), ("fake", "FakeKVManager")])
def test_other_users_get_what_they_asked_for(start, backend, manager):
    launcher = start("decode", None, backend=backend).launcher
    assert launcher.call("manager_class") == manager
    assert not launcher.call("has_imported", "weft.sglang")


def test_a_user_of_nixl_is_still_told_to_install_it(start):
    with pytest.raises(ProcessFailed, match="Please install NIXL"):
        start("decode", Model(), backend="nixl")


def test_a_list_of_plugins_without_weft_takes_the_choice_away(start):
    with pytest.raises(ProcessFailed, match="SystemExit"):
        start("decode", None, SGLANG_PLUGINS="another")


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"flags": ["--use-ray"]}, "With --use-ray, SGLang's schedulers load no plug-ins"),
        ({"flags": ["--disaggregation-ib-device", "mlx5_77"]}, 'names "mlx5_77", which is no network interface'),
        ({"WEFT_TRANSPORTS": "pigeon"}, "WEFT_TRANSPORTS"),
        ({"SGLANG_DISAGGREGATION_NIXL_BACKEND_PARAMS": "{"}, "must be a JSON object"),
        ({"SGLANG_DISAGGREGATION_NIXL_BACKEND_PARAMS": '{"weft_paths": 2}'}, "whose values are strings"),
    ],
)
def test_a_wrong_setting_stops_the_start(start, options, error):
    with pytest.raises(ProcessFailed, match=error):
        start("decode", Model(), **options)


def test_settings_come_through_sglangs_variable_too_and_ipv6_serves(start):
    model = Model()
    parameters = '{"weft_transports": "tcp", "num_threads": "3"}'
    settings = {"SGLANG_DISAGGREGATION_NIXL_BACKEND_PARAMS": parameters, "SGLANG_HOST_IP": "::1"}
    prefill, decode = start("prefill", model, **settings), start("decode", model, **settings)
    serve(prefill, decode, requests_of(model, 9))
    assert set(prefill.each("bytes_by_lane")[0]) == {"tcp"}
