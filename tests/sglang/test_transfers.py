"""SGLang's own managers, senders, receivers and bootstrap server move caches through Weft, between real processes."""

import pytest
from scenario import Model, requests_of
from servers import serve

PAIRS = {
    "equal": (Model(), 1, 1),
    "equal, two ranks": (Model(page_size=1, state=("mamba", "swa")), 2, 2),
    "prepared state": (Model(state=("mamba", "swa"), prepares_state=True), 1, 1),
    "part of decode's cache on the host": (Model(is_mla=True, host_buffers=2), 1, 1),
    "wider decode": (Model(state=("mamba", "swa")), 1, 2),
    "wider prefill": (Model(state=("mamba", "swa")), 4, 2),
    "more ranks than heads": (Model(heads=2, page_size=1), 1, 4),
    "MLA, wider decode": (Model(is_mla=True, state=("dsa",)), 1, 2),
    "MLA, wider prefill": (Model(is_mla=True, page_size=1, state=("dsa",)), 2, 1),
}


@pytest.mark.parametrize("pair", PAIRS)
def test_every_word_lands_in_its_place(start_on_lane, lane, pair):
    model, prefill_width, decode_width = PAIRS[pair]
    prefill, decode = start_on_lane("prefill", model, prefill_width), start_on_lane("decode", model, decode_width)
    serve(prefill, decode, requests_of(model, 1))
    serve(prefill, decode, requests_of(model, model.pages - 1, is_shuffled=False))
    serve(prefill, decode, requests_of(model, 90, 3, 17, 64, 1, 40, chunks=4))
    assert set(prefill.each("bytes_by_lane")[0]) == {lane}


def test_a_request_whose_pages_decode_has_cached_moves_only_its_auxiliary_data(start):
    model = Model()
    serve(start("prefill", model), start("decode", model), requests_of(model, 0))


def test_two_prefills_serve_two_decodes(start):
    model = Model()
    prefills, decodes = ([start(mode, model, 2) for _ in range(2)] for mode in ("prefill", "decode"))
    for prefill in prefills:
        for decode in decodes:
            serve(prefill, decode, requests_of(model, 20, 30, chunks=2))
