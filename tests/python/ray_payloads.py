"""Tensors of every kind that weft.ray moves, which are the same in each process, and their comparison."""

import warnings

import torch


def all_dtypes():
    """But for the quantised ones, of which no plain tensor can be made."""
    dtypes = {each for each in vars(torch).values() if isinstance(each, torch.dtype)}
    return sorted((dtype for dtype in dtypes if not str(dtype).startswith("torch.q")), key=str)


def every_kind(device="cpu"):
    random = torch.Generator().manual_seed(1)

    def noise(*shape):
        return torch.randint(256, shape, dtype=torch.uint8, generator=random).to(device)

    matrix = noise(300, 400).float()
    with warnings.catch_warnings(action="ignore"):
        typed = [(noise(3, 32) % 2 if dtype == torch.bool else noise(3, 32)).view(dtype) for dtype in all_dtypes()]
    shaped = [matrix[:0], matrix.new_empty(2, 0, 3), matrix[4, 5], noise(5 << 20), noise(1)]
    views = [matrix, matrix[7], matrix[7:9], matrix.T, matrix[:, ::2], matrix[0].expand(3, -1), matrix[:1, 3]]
    lazy = [(matrix * 1j).conj(), (matrix * 1j).conj().imag]
    with_gradient = [matrix.clone().requires_grad_(), torch.ones(3, device=device, requires_grad=True) * 2]
    return [*typed, *shaped, *views, *lazy, *with_gradient]


def not_plain():
    with warnings.catch_warnings(action="ignore"):
        return [torch.eye(3).to_sparse(), torch.empty(2, 3, device="meta"), torch.ones(4).share_memory_()]


def bytes_of(tensor):
    if tensor.is_meta or not tensor.numel():
        return b""
    plain = tensor.detach().to_dense().resolve_conj().resolve_neg().contiguous()
    return plain.as_strided([plain.numel()], [1]).view(torch.uint8).cpu().numpy().tobytes()


def assert_same(got, expected):
    """Of nested containers too."""
    assert type(got) is type(expected)
    if isinstance(expected, torch.Tensor):
        for name in "shape", "dtype", "device", "layout", "requires_grad":
            assert getattr(got, name) == getattr(expected, name), name
        assert bytes_of(got) == bytes_of(expected)
    elif isinstance(expected, dict):
        assert_same(list(got.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for one, other in zip(got, expected, strict=True):
            assert_same(one, other)
    else:
        assert got == expected
