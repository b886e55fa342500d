"""A module or a `state_dict` as plain tensors: a quick fingerprint for each call, and a description when it changes."""

import itertools
from collections.abc import Hashable, Iterator, Mapping
from functools import cached_property
from operator import attrgetter, is_
from typing import Any, NamedTuple, TypeAlias

from ..errors import InvalidArgument
from ._boxes import Box
from ._dtensors import runs_here
from ._parts import Part
from ._torch import Tensor, torch

Model: TypeAlias = Any
"""A `torch.nn.Module`, or a mapping from names to tensors, DTensors, parts and lists of parts."""

PLAIN = {torch.Tensor, torch.nn.Parameter}
_FACTS = torch.Tensor.data_ptr, torch.Tensor.stride, attrgetter("shape"), attrgetter("dtype")


class Kind(NamedTuple):
    """Of a whole tensor."""

    dtype: Any
    shape: tuple[int, ...]


class Slab(NamedTuple):
    """A box of the whole `name`, which starts at `corner` in the state's tensor `number`."""

    name: str
    box: Box
    number: int
    corner: tuple[int, ...]
    memory: Hashable
    """Equal for tied weights."""


class Description(NamedTuple):
    kinds: dict[str, Kind]
    slabs: list[Slab]
    devices: list[Any]
    """The one with the most bytes comes first."""


class _Role(NamedTuple):
    name: str
    shape: Any = None
    offset: Any = None
    mesh: Any = None
    placements: Any = None


def _unwrap(name: str, value: Any) -> Iterator[tuple[Tensor, _Role]]:
    if isinstance(value, Part):
        yield value.tensor, _Role(name, value.shape, value.offset)
    elif isinstance(value, list | tuple) and value and all(isinstance(part, Part) for part in value):
        for part in value:
            yield from _unwrap(name, part)
    elif hasattr(value, "device_mesh"):
        yield value.to_local(), _Role(name, value.shape, None, value.device_mesh, value.placements)
    elif isinstance(value, torch.Tensor):
        yield value, _Role(name)
    else:
        raise TypeError(f'"{name}" is a {type(value).__name__}, and no tensor or Part. Pass a state_dict without it.')


def _check_plain(name: str, tensor: Tensor) -> None:
    if not isinstance(name, str):
        raise TypeError(f"the names in a state_dict are strings, and {name!r} is none")
    causes = (
        (torch.nn.parameter.is_lazy(tensor), "belongs to a lazy module that has not run"),
        (hasattr(tensor, "__tensor_flatten__"), f"is a {type(tensor).__name__}. Pass the tensors that it wraps"),
        (tensor.device.type not in ("cpu", "cuda"), f"is on the {tensor.device.type} device, and not a CPU or a GPU"),
        (tensor.layout != torch.strided or tensor.is_nested, "is sparse or nested. Pass its parts"),
        (tensor.is_quantized, "is quantised. Pass its int_repr(), and its scale and zero point separately"),
    )
    for holds, cause in causes:
        if holds:
            raise InvalidArgument(f'"{name}" {cause}.')
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise InvalidArgument(f'"{name}" has no memory at present: its storage has been resized to 0.')


class State:
    """A model as one call finds it. It keeps the tensors alive."""

    def __init__(self, model: Model) -> None:
        self._module = model if isinstance(model, torch.nn.Module) else None
        values = model if self._module is None else model.state_dict()
        if not isinstance(values, dict) and not isinstance(values, Mapping):
            raise TypeError(f"a model is a torch.nn.Module or a state_dict, and not a {type(model).__name__}")
        if not values:
            raise InvalidArgument("the state_dict is empty")
        self.tensors = list(values.values())
        self._roles: list[Any] = list(values)
        if not PLAIN.issuperset(map(type, self.tensors)):
            with torch.no_grad():
                pairs = [pair for name, value in values.items() for pair in _unwrap(name, value)]
            self.tensors, self._roles = [tensor for tensor, _ in pairs], [role for _, role in pairs]

    @cached_property
    def fingerprint(self) -> tuple[list[Any], ...]:
        return self.take_fingerprint()

    def take_fingerprint(self) -> tuple[list[Any], ...]:
        try:
            return self._roles, *[list(map(fact, self.tensors)) for fact in _FACTS]
        except (RuntimeError, ValueError):
            self.describe()
            raise

    def has_memory_of(self, earlier: "State") -> bool:
        """Whether it has the same tensor objects at the same addresses, which takes a fifth of a fingerprint's time."""
        roles, addresses, *_ = earlier.fingerprint
        is_same = self._roles == roles and all(map(is_, self.tensors, earlier.tensors))
        return is_same and list(map(torch.Tensor.data_ptr, self.tensors)) == addresses

    def describe(self) -> Description:
        kinds: dict[str, Kind] = {}
        slabs: list[Slab] = []
        sizes: dict[Any, int] = {}
        for number, (tensor, role) in enumerate(zip(self.tensors, self._roles, strict=True)):
            name, shape, offset, mesh, placements = role if isinstance(role, _Role) else _Role(role)
            _check_plain(name, tensor)
            kind = Kind(tensor.dtype, tuple(tensor.shape if shape is None else shape))
            if kinds.setdefault(name, kind) != kind:
                raise InvalidArgument(f'the parts of "{name}" differ in dtype, or in the shape of the whole')
            if mesh is None:
                starts = offset or [0] * tensor.ndim
                runs = [[range(at, at + length)] for at, length in zip(starts, tensor.shape, strict=True)]
            elif (found := runs_here(name, mesh, placements, shape, tensor.shape)) is None:
                continue
            else:
                runs = found
            if not tensor.numel():
                continue
            sizes[tensor.device] = sizes.get(tensor.device, 0) + tensor.nbytes
            memory = tensor.data_ptr(), tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg()
            placed = [zip(each, itertools.accumulate(map(len, each), initial=0), strict=False) for each in runs]
            for choice in itertools.product(*placed):
                box = Box(tuple(run.start for run, _ in choice), tuple(len(run) for run, _ in choice))
                corner = tuple(at for _, at in choice)
                slabs.append(Slab(name, box, number, corner, (memory, corner, box.size)))
        slabs.sort(
            key=lambda slab: (slab.name, slab.box)
        )  # All sides fill in one order, so none waits long for another.
        return Description(kinds, slabs, sorted(sizes, key=lambda device: -sizes[device]) or [torch.device("cpu")])

    def check_writable(self, description: Description) -> None:
        """Refuses what a copy would fail on half-way, or would never bring to the model."""
        own = None
        if self._module is not None:
            with torch.no_grad():
                held = itertools.chain(self._module.parameters(), self._module.buffers())
                plain = [tensor for value in held for tensor, _ in _unwrap("", value)]
            own = {_storage_of(tensor) for tensor in plain}
        for slab in description.slabs:
            tensor = self.tensors[slab.number]
            if any(stride == 0 and length > 1 for stride, length in zip(tensor.stride(), tensor.shape, strict=True)):
                raise InvalidArgument(f'"{slab.name}" is expanded, so several of its items share one place in memory.')
            if own is not None and _storage_of(tensor) not in own:
                raise InvalidArgument(
                    f'the module\'s state_dict() gives a copy for "{slab.name}", so writing to it would not change '
                    "the module. Pull into that state_dict, and pass it to load_state_dict."
                )


def _storage_of(tensor: Tensor) -> int | None:
    try:
        return int(tensor.untyped_storage().data_ptr())
    except (RuntimeError, ValueError):
        return None
