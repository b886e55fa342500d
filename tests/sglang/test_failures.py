"""Aborts, deaths and refusals fail the requests that they touch, with the reason, and no others."""

import signal
import subprocess

import pytest
from scenario import Model, requests_of
from servers import admit, outcomes, serve

SMALL = Model()
# A request of all its pages has 32 MiB, which is more than lies between two processes when one of them is stopped.
LARGE = Model(layers=4, heads=8, head_size=128, page_size=8)
QUICK_HEARTBEAT = {"SGLANG_DISAGGREGATION_HEARTBEAT_INTERVAL": "2", "SGLANG_DISAGGREGATION_HEARTBEAT_MAX_FAILURE": "1"}


def stall_amid_a_write(prefill, decode):
    """Gives a request whose first chunk has landed, and whose last is on its way to a stopped decode."""
    (request,) = requests_of(LARGE, LARGE.pages - 1, chunks=2)
    admit(prefill, decode, request)
    prefill.each("send", request, 0)
    prefill.each("wait_until_chunks_landed", request, 1)
    decode.signal(signal.SIGSTOP)
    prefill.each("send", request, 1)
    prefill.each("wait_until_writing", request)
    return request


@pytest.mark.parametrize("quitter", ["prefill", "decode"])
@pytest.mark.parametrize("chunks_sent", [0, 1])
def test_an_abort_ends_the_request_on_both_sides(start_on_lane, quitter, chunks_sent):
    servers = {mode: start_on_lane(mode, SMALL) for mode in ("prefill", "decode")}
    (request,) = requests_of(SMALL, 100, chunks=2)
    admit(*servers.values(), request)
    for chunk in range(chunks_sent):
        servers["prefill"].each("send", request, chunk)
    servers["prefill"].each("wait_until_chunks_landed", request, chunks_sent)
    servers[quitter].each("abort", request)
    assert all("Abort" in outcome for outcome in outcomes(request, *servers.values()))
    servers["decode"].each("take", request)
    serve(*servers.values(), requests_of(SMALL, 200, chunks=3))


def test_nothing_lands_once_decode_may_free_the_pages_of_an_aborted_write(start_on_lane):
    prefill, decode = start_on_lane("prefill", LARGE), start_on_lane("decode", LARGE)
    request = stall_amid_a_write(prefill, decode)
    decode.signal(signal.SIGCONT)
    decode.each("abort", request)
    decode.each("wait_until_free", request)
    decode.each("take", request)
    outcomes(request, prefill, decode)
    serve(prefill, decode, requests_of(LARGE, 5))


def test_prefill_outlives_decodes_that_are_killed_amid_a_write_and_keeps_nothing_of_theirs(start_on_lane):
    prefill, survivor = start_on_lane("prefill", LARGE), start_on_lane("decode", LARGE)
    serve(prefill, survivor, requests_of(LARGE, 200))
    (before,) = prefill.each("holdings")
    for _ in range(2):
        decode = start_on_lane("decode", LARGE)
        request = stall_amid_a_write(prefill, decode)
        decode.kill()
        assert "" not in outcomes(request, prefill)
        serve(prefill, survivor, requests_of(LARGE, 5))
    prefill.each("wait_until_holding", before)


def test_a_decode_that_dies_before_the_first_chunk_fails_only_its_request(start_on_lane):
    prefill, decode = start_on_lane("prefill", SMALL), start_on_lane("decode", SMALL)
    (request,) = requests_of(SMALL, 5)
    admit(prefill, decode, request)
    decode.kill()
    prefill.each("send", request, 0)
    assert "" not in outcomes(request, prefill)
    serve(prefill, start_on_lane("decode", SMALL), requests_of(SMALL, 5))


def test_decode_outlives_a_prefill_that_is_killed_amid_a_write(start_on_lane):
    prefill, decode = start_on_lane("prefill", LARGE), start_on_lane("decode", LARGE, **QUICK_HEARTBEAT)
    request = stall_amid_a_write(prefill, decode)
    prefill.kill()
    decode.signal(signal.SIGCONT)
    (outcome,) = outcomes(request, decode)
    assert "Lost connection with prefill" in outcome
    decode.each("take", request)
    serve(start_on_lane("prefill", LARGE), decode, requests_of(LARGE, 50, chunks=2))


@pytest.mark.parametrize("decode_width", [1, 2])
def test_a_connection_that_was_lost_while_idle_costs_no_request(start_on_lane, decode_width):
    model = Model(state=("mamba", "swa"), prepares_state=True)
    prefill, decode = start_on_lane("prefill", model), start_on_lane("decode", model, decode_width)
    for _ in range(3):
        serve(prefill, decode, requests_of(model, 30, 40, chunks=2))
        prefill.each("cut_connections")


def refusal(prefill, decode):
    """The reason for which a request fails, which both sides must know."""
    (request,) = requests_of(SMALL, 5)
    admit(prefill, decode, request)
    prefill.each("send", request, 0)
    (reason,) = outcomes(request, prefill, decode)
    return reason


def test_a_decode_with_another_layout_fails_only_its_requests(start):
    prefill = start("prefill", SMALL)
    assert "decode registered fewer KV regions" in refusal(prefill, start("decode", Model(layers=2)))
    serve(prefill, start("decode", SMALL), requests_of(SMALL, 5))


def test_a_server_on_another_backend_is_turned_away(start):
    decode = start("decode", SMALL)
    decode.each("claim_backend", "nixl")
    assert decode.each("reaches", start("prefill", SMALL).bootstrap) == [False]


@pytest.fixture
def two_hosts():
    """The settings of a server on this host, and of one in another network namespace."""
    with subprocess.Popen(["unshare", "-n", "sh", "-c", "echo; read end"], stdin=-1, stdout=-1) as holder:
        holder.stdout.readline()
        there = f"/proc/{holder.pid}/ns/net"
        subprocess.run(f"ip link add near type veth peer name far netns {holder.pid}".split(), check=True)
        for prefix, name, number in [([], "near", 1), (["nsenter", f"--net={there}"], "far", 2)]:
            script = f"address add 10.9.0.{number}/24 dev {name}\nlink set {name} up\nlink set lo up\n"
            subprocess.run([*prefix, "ip", "-batch", "-"], input=script, text=True, check=True)
        yield {"SGLANG_HOST_IP": "10.9.0.1"}, {"SGLANG_HOST_IP": "10.9.0.2", "TEST_NETWORK": there}
        subprocess.run(["ip", "link", "delete", "near"], check=True)


def test_across_hosts_a_request_says_which_secret_to_set(start, two_hosts):
    here, there = two_hosts
    prefill, decode = start("prefill", SMALL, **here), start("decode", SMALL, **there)
    for _ in range(2):
        assert "set WEFT_SECRET_FILE" in refusal(prefill, decode)
    serve(prefill, start("decode", SMALL, **here), requests_of(SMALL, 5))

    prefill = start("prefill", SMALL, WEFT_SECRET="what both of them know", **here)
    assert "set WEFT_SECRET_FILE" in refusal(prefill, decode)
    serve(prefill, start("decode", SMALL, 2, WEFT_SECRET="what both of them know", **there), requests_of(SMALL, 99, 7))
    assert set(prefill.each("bytes_by_lane")[0]) == {"tcp"}
