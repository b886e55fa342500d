"""Page tables with dimensions, checked against NumPy's own indexing."""

import numpy as np
import pytest
import weft

LAYERS, BLOCKS, TOKENS, HEADS, HEAD_SIZE = 3, 12, 4, 4, 8
SHAPE = (2, BLOCKS, TOKENS, HEADS, HEAD_SIZE)
DIMS = ("kv", "block", "token", "head")


def filled(shape=SHAPE):
    return [np.random.default_rng(layer).integers(1, 60_000, shape, np.uint16) for layer in range(LAYERS)]


def zeros(shape=SHAPE):
    return [np.zeros(shape, np.uint16) for _ in range(LAYERS)]


def tables(pair, mine, theirs, my_dims=DIMS, their_dims=DIMS):
    pair.exported = pair.there.context.page_table(theirs, their_dims)
    return pair.here.context.page_table(mine, my_dims), pair.here.context.import_table(pair.exported.key)


def test_one_list_of_blocks_serves_all_layers(connect, lane):
    pair = connect(transports=lane)
    source, target = filled(), zeros()
    mine, theirs = tables(pair, target, source)
    assert theirs.dims == {"tensor": LAYERS, "kv": 2, "block": BLOCKS, "token": TOKENS, "head": HEADS}
    pages = mine.select(block=[0, 7, 3])
    assert len(pages) == LAYERS * 2 * 3 * TOKENS * HEADS
    pair.peer.read(pages, theirs.select(block=np.array([11, 2, 5], np.int32)), note="request 1").wait()
    assert pair.there.next_note().wait().data == b"request 1"
    for got, layer in zip(target, source, strict=True):
        expected = np.zeros_like(got)
        expected[:, [0, 7, 3]] = layer[:, [11, 2, 5]]
        assert np.array_equal(got, expected)


def test_sides_may_differ_in_layout_block_size_and_heads(connect, lane):
    pair = connect(transports=lane)
    source = filled()
    # One pool for all layers, with blocks outermost, twice the tokens in a block, and heads outside tokens.
    pool = np.zeros((5, LAYERS, 2, 2, 2 * TOKENS, HEAD_SIZE), np.uint16)
    views = {f"layer {n}": pool[:, n] for n in range(LAYERS)}
    mine, theirs = tables(pair, source, views, their_dims=("block", "kv", "head", "token"))
    pair.peer.put(mine.select(block=[9, 1, 4, 6], head=slice(2, 4)), theirs.select(block=[3, 0]), visible=True).wait()
    expected = np.zeros_like(pool)
    for n, layer in enumerate(source):
        tokens = layer[:, [9, 1, 4, 6], :, 2:4].reshape(2, 2, 2 * TOKENS, 2, HEAD_SIZE)
        expected[[3, 0], n] = tokens.transpose(1, 0, 3, 2, 4)
    assert np.array_equal(pool, expected)


def test_a_permuted_view_is_moved_by_its_meaning(pair):
    source = filled()
    target = [layer.transpose(1, 0, 3, 2, 4) for layer in zeros((BLOCKS, 2, HEADS, TOKENS, HEAD_SIZE))]
    mine, theirs = tables(pair, source, target)
    pair.peer.put(mine[:], theirs.select(), visible=True).wait()
    assert np.array_equal(target, source)
    with pytest.raises(weft.InvalidArgument, match=r"axis 3 is not\. Give it a name"):
        pair.here.context.page_table(target, ("kv", "block"))


def test_dimensions_can_be_given_for_regions(pair):
    source, target = np.arange(96, dtype=np.uint8), np.zeros(96, np.uint8)
    region, remote = pair.expose(target)
    mine = weft.PageTable(pair.here.context.register(source), 4, dims={"layer": 2, "block": 12})
    theirs = weft.RemotePageTable([remote[:48], remote[48:]], 4, dims={"block": (6, 8)})
    pair.peer.put(mine.select(block=slice(0, 12, 4)), theirs.select(block=range(1, 4)), visible=True).wait()
    assert np.array_equal(target.reshape(2, 6, 8)[:, 1:4, :4], source.reshape(2, 12, 4)[:, ::4])
    assert np.count_nonzero(target) == 23
    region.release()


def test_an_index_is_checked_against_its_own_dimension(pair):
    target = zeros()
    mine, theirs = tables(pair, filled(), target)
    for block in (BLOCKS, -1):
        with pytest.raises(weft.OutOfBounds, match=f'block {block} at position 1, .* "block" has {BLOCKS}'):
            pair.peer.put(mine.select(block=[0, 1]), theirs.select(block=[0, block])).wait()
    with pytest.raises(weft.OutOfBounds, match="stop is 5"):
        mine.select(head=slice(2, 5))
    with pytest.raises(weft.InvalidArgument, match=r"'layer'.*tensor, kv, block, token, head"):
        mine.select(layer=0)
    with pytest.raises(weft.InvalidArgument, match="select"):
        mine[[0, 1]]
    with pytest.raises(TypeError, match="integers"):
        mine.select(block=np.array([0.5]))
    pair.peer.flush().wait()
    assert not np.any(target)


def test_tensors_that_make_no_table_are_refused(pair):
    context, layer = pair.here.context, zeros()[0]
    for tensors, dims, words in [
        ([layer, layer[:, :6]], DIMS, "tensor 1 differs"),
        ([layer[:, ::-1]], DIMS, "reversed"),
        ([], DIMS, "at least one"),
        (layer, (*DIMS, "a", "b"), "6 names"),
        (layer, ("kv", "kv"), "two dimensions"),
    ]:
        with pytest.raises(weft.InvalidArgument, match=words):
            context.page_table(tensors, dims)
    with pytest.raises(TypeError, match="dims maps"):
        weft.PageTable(context.register(layer), 16, dims=["block"])


def test_several_tables_are_one_operation_with_one_note(connect, lane):
    pair = connect(transports=lane)
    keys, index, far_keys, far_index = filled(), filled((BLOCKS, 33)), zeros(), zeros((BLOCKS, 33))
    mine, theirs = tables(pair, keys, far_keys)
    exported = pair.there.context.page_table(far_index, "block")
    my_index, their_index = pair.here.context.page_table(index, "block"), pair.here.context.import_table(exported.key)

    def put(block, note):
        pairs = [
            (mine.select(block=1), theirs.select(block=2)),
            (my_index.select(block=1), their_index.select(block=block)),
        ]
        return pair.peer.put(pairs, note=note)

    with pytest.raises(weft.OutOfBounds, match="in pair 1"):
        put(BLOCKS, b"bad").wait()
    assert not np.any(far_keys)
    put(2, b"x" * 65_536).wait()
    assert pair.there.next_note().wait().data == b"x" * 65_536
    assert np.array_equal(np.array(far_keys)[:, :, 2], np.array(keys)[:, :, 1])
    assert np.array_equal(np.array(far_index)[:, 2], np.array(index)[:, 1])
    with pytest.raises(TypeError, match="element 1"):
        pair.peer.put([(mine[:], theirs[:]), (mine[:], mine[:])])


def test_one_grant_covers_a_requests_blocks(connect, lane):
    pair = connect(transports=lane)
    source, target = filled(), zeros()
    mine, _ = tables(pair, source, target)
    with pair.exported.select(block=[10, 4]).grant("write") as grant:
        granted = pair.here.context.import_table(grant.key)
        assert granted.dims["block"] == 2
        pair.peer.put(mine.select(block=[0, 1]), granted[:], visible=True).wait()
    with pytest.raises(weft.Revoked):
        pair.peer.put(mine.select(block=[2, 3]), granted[:], visible=True).wait()
    expected = np.zeros_like(target)
    expected[:, :, [10, 4]] = np.array(source)[:, :, :2]
    assert np.array_equal(target, expected)


def test_pages_may_lie_at_any_offsets(pair):
    source, target = np.arange(1, 101, dtype=np.uint8), np.zeros(10, np.uint8)
    region, remote = pair.expose(target)
    local = pair.here.context.register(source)
    mine = weft.PageTable([], 1)
    with pytest.raises(weft.OutOfBounds):
        mine.add(local, 4, offsets=[0, 97])
    mine.add(local, np.array([3, 5, 2]), offsets=np.array([50, 7, 8]))
    pair.peer.put(mine[[1, 0, 2]], weft.RemotePageTable(remote, 10)[0], visible=True).wait()
    assert target.tolist() == [8, 9, 10, 11, 12, 51, 52, 53, 9, 10]
    region.release()


def test_a_slice_of_a_huge_table_is_refused_before_it_is_spelt_out(run):
    run("""
        import mmap, resource, pytest, weft
        context = weft.Context()
        region = context.register(mmap.mmap(-1, 1 << 28, prot=mmap.PROT_READ))
        table = context.import_table(weft.PageTable(region, 1).key)
        in_use = int(open("/proc/self/statm").read().split()[0]) * mmap.PAGESIZE
        resource.setrlimit(resource.RLIMIT_AS, (in_use + (64 << 20), resource.RLIM_INFINITY))
        for choose in lambda: table[:], lambda: table.select(page=slice(None, None, -1)):
            with pytest.raises(weft.LimitExceeded, match="268435456 pages, and the limit is 134217728"):
                choose()
        """)


@pytest.mark.parametrize(("my_page", "their_page", "their_stride"), [(8, 8, 8), (8, 8, 16), (8, 16, 16), (16, 8, 8)])
def test_runs_of_neighbouring_pages_may_end_anywhere_on_either_side(pair, my_page, their_page, their_stride):
    dice, size = np.random.default_rng(7), 16_000

    def in_runs(count):
        runs = np.split(np.arange(count), np.sort(dice.choice(count, 40)))
        return np.concatenate([runs[at] for at in dice.permutation(len(runs))])

    source = dice.integers(1, 256, (LAYERS, size // my_page, my_page), np.uint8)
    target = np.zeros((LAYERS, size // their_page, their_stride), np.uint8)
    region, remote = pair.expose(target)
    mine = weft.PageTable(pair.here.context.register(source), my_page, dims={"layer": LAYERS, "page": size // my_page})
    theirs = weft.RemotePageTable(
        remote, their_page, dims={"layer": LAYERS, "page": (size // their_page, their_stride)}
    )
    here, there = in_runs(size // my_page), in_runs(size // their_page)
    pair.peer.put(mine.select(page=here), theirs.select(page=there), visible=True).wait()
    assert np.array_equal(target[:, there, :their_page].ravel(), source[:, here].ravel())
    assert not target[..., their_page:].any()
    region.release()
