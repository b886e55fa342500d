"""NIXL's descriptor lists, and how they are made from tuples, arrays and tensors."""

import array
import enum
import io
import itertools
import logging
import operator
import pickle
import sys
from collections.abc import Iterable
from typing import Any, ClassVar, Self, TypeAlias, TypeVar

import numpy as np
import numpy.typing as npt

from ._errors import nixlMismatchError, nixlNotFoundError

Integers: TypeAlias = npt.NDArray[np.int64]
Descriptor: TypeAlias = tuple[Any, ...]

# The extension repeats it to make the words of a list.
_ONE_ROW = array.array("Q", (0, 0, 0))

_log = logging.getLogger(__package__)


class nixl_mem_t(enum.IntEnum):
    DRAM_SEG = 0
    VRAM_SEG = 1
    BLK_SEG = 2
    OBJ_SEG = 3
    FILE_SEG = 4

    __str__ = enum.Enum.__str__


MEMORY_TYPES = {
    "DRAM": nixl_mem_t.DRAM_SEG,
    "VRAM": nixl_mem_t.VRAM_SEG,
    "FILE": nixl_mem_t.FILE_SEG,
    "BLOCK": nixl_mem_t.BLK_SEG,
    "OBJ": nixl_mem_t.OBJ_SEG,
    "cpu": nixl_mem_t.DRAM_SEG,
    "cuda": nixl_mem_t.VRAM_SEG,
}


def as_bytes(value: object) -> bytes:
    """NIXL takes a name or a message as text or as bytes."""
    if type(value) is bytes:
        return value
    if isinstance(value, str):
        return value.encode()
    if isinstance(value, bytes | bytearray):
        return bytes(value)
    raise TypeError(f"expected str or bytes, and not {type(value).__name__}")


def as_text(value: object) -> str:
    return value if isinstance(value, str) else as_bytes(value).decode()


def checked_rows(rows: npt.NDArray[Any], columns: int) -> Integers:
    if rows.ndim != 2 or rows.shape[1] != columns or rows.dtype not in (np.uint64, np.int64):
        raise ValueError(f"descs must be a Nx{columns} numpy array of uint64 or int64")
    if not rows.flags.c_contiguous:
        raise ValueError("descs must be a C-contiguous numpy array")
    return rows.view(np.int64)


def _words_of(numbers: Iterable[Any]) -> "array.array[int]":
    try:
        return array.array("Q", numbers)
    except (TypeError, OverflowError) as error:
        raise RuntimeError(f"an address, a length or a device is not an unsigned 64-bit integer: {error}") from None


class _DescriptorList:
    """Holds the address, length and device of each descriptor in one array. Some lists have a fourth field, a label."""

    _fields: ClassVar[int]

    def __init__(self, type: nixl_mem_t, descs: int | list[Descriptor] | npt.NDArray[Any] = 0, init_size: int = 0):
        if not isinstance(type, nixl_mem_t):
            raise TypeError(f"a descriptor list's type is a nixl_mem_t, and not {type!r}")
        self._type = type
        self._words = array.array("Q")
        self._labels: list[bytes] = []
        if isinstance(descs, list):
            self._extend(descs)
            return
        if isinstance(descs, np.ndarray):
            self._words.frombytes(checked_rows(descs, 3).tobytes())
        else:
            self._words.frombytes(bytes(3 * 8 * (operator.index(descs) or init_size)))
        if self._fields == 4:
            self._labels = [b""] * self.descCount()

    def _extend(self, descs: list[Descriptor]) -> None:
        if not all(issubclass(kind, tuple) for kind in set(map(type, descs))):
            raise TypeError("Each descriptor must be a tuple when provided as a list")
        if set(map(len, descs)) - {self._fields}:
            raise ValueError(f"Each descriptor tuple must have exactly {self._fields} elements")
        labels = [as_bytes(desc[3]) for desc in descs] if self._fields == 4 else []
        triples = map(operator.itemgetter(0, 1, 2), descs) if labels else descs
        self._words += _words_of(itertools.chain.from_iterable(triples))
        self._labels += labels

    def _rows(self) -> Integers:
        """A view of three columns. The list cannot change its size while the view lives."""
        return np.frombuffer(self._words, np.int64).reshape(-1, 3)

    def _alone(self, desc: Descriptor) -> Self:
        return type(self)(self._type, [tuple(desc[field] for field in range(self._fields))])

    def _span(self, index: int) -> slice:
        if operator.index(index) < 0:
            raise TypeError(f"a descriptor's index is not negative, as {index} is")
        if index >= self.descCount():
            raise IndexError("Index is out of range")
        return slice(3 * index, 3 * index + 3)

    def getType(self) -> nixl_mem_t:
        return self._type

    def descCount(self) -> int:
        return len(self._words) // 3

    def isEmpty(self) -> bool:
        return not self._words

    def addDesc(self, desc: Descriptor) -> None:
        self._extend([tuple(desc[field] for field in range(self._fields))])

    append = addDesc

    def remDesc(self, index: int) -> None:
        del self._words[self._span(index)], self._labels[index : index + 1]

    def index(self, desc: Descriptor) -> int:
        for index in np.flatnonzero((self._rows() == self._alone(desc)._rows()).all(axis=1)).tolist():
            if self[index] == self._alone(desc)[0]:
                return int(index)
        raise nixlNotFoundError(f"the list does not hold {desc}")

    def clear(self) -> None:
        del self._words[:], self._labels[:]

    def print(self) -> None:
        print(f"DescList of mem type {self._type.name}", *map(self.__getitem__, range(self.descCount())), sep="\n")

    def __getitem__(self, index: int) -> Descriptor:
        return (*self._words[self._span(index)], *self._labels[index : index + 1])

    def __setitem__(self, index: int, desc: Descriptor) -> None:
        new = self._alone(desc)
        self._words[self._span(index)] = new._words
        self._labels[index : index + 1] = new._labels

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(self) == vars(other)

    __hash__ = None  # type: ignore[assignment]

    def __getstate__(self) -> tuple[int, bytes, list[bytes]]:
        return int(self._type), self._words.tobytes(), self._labels

    def __setstate__(self, state: tuple[int, bytes, list[bytes]]) -> None:
        kind, words, labels = state
        self._type, self._words = nixl_mem_t(kind), array.array("Q", as_bytes(words))
        self._labels = list(map(as_bytes, labels))
        if len(self._words) % 3 or len(labels) != (self.descCount() if self._fields == 4 else 0):
            raise nixlMismatchError("the serialised descriptors are damaged")


class nixlXferDList(_DescriptorList):
    """Memory to transfer: (address, length, device)."""

    _fields = 3


class nixlRegDList(_DescriptorList):
    """Memory to register: (address, length, device, information for the backend)."""

    _fields = 4

    def trim(self) -> nixlXferDList:
        return nixlXferDList(self._type, self._rows())


class nixlRemoteDList(_DescriptorList):
    """Memory of other agents: (address, length, device, agent)."""

    _fields = 4

    def __getitem__(self, index: int) -> Descriptor:
        *numbers, agent = super().__getitem__(index)
        return (*numbers, agent.decode())


_List = TypeVar("_List", bound=_DescriptorList)


def _is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")  # A program that has not imported it has no tensors.
    return torch is not None and isinstance(value, torch.Tensor)


def _list_of_tensors(kind: type[_List], tensors: list[Any]) -> _List | None:
    if any(tensor.device != tensors[0].device or not tensor.is_contiguous() for tensor in tensors):
        _log.error("Tensors make descriptors only if each is contiguous, and all are on one device.")
        return None
    device = tensors[0].get_device()
    rows = np.array([(tensor.data_ptr(), tensor.nbytes, max(device, 0)) for tensor in tensors], np.uint64)
    return kind(nixl_mem_t.DRAM_SEG if device < 0 else nixl_mem_t.VRAM_SEG, rows)


def make_list(kind: type[_List], source: Any, mem_type: str | None) -> _List | None:
    """As NIXL does, this logs why `source` makes no list, and gives None."""
    if isinstance(source, kind):
        return source
    if isinstance(source, _DescriptorList):
        _log.error("A %s cannot stand for a %s.", type(source).__name__, kind.__name__)
        return None
    first, is_local = source[0], kind is not nixlRemoteDList
    if isinstance(first, tuple):
        fits = len(first) == kind._fields
    elif is_local and _is_tensor(first):
        return _list_of_tensors(kind, [source] if _is_tensor(source) else source)
    else:
        fits = is_local and isinstance(source, np.ndarray) and source.shape[1:] == (3,)
    if not fits or mem_type is None:
        _log.error("A %s is made of tensors, or of a memory type and rows of %d fields.", kind.__name__, kind._fields)
        return None
    return kind(MEMORY_TYPES[mem_type], source)


def storages_of(source: Any) -> list[object]:
    """What holds the bytes of each descriptor, if `make_list` has made them of tensors."""
    if isinstance(source, _DescriptorList) or not _is_tensor(source[0]):
        return []
    return [tensor.untyped_storage() for tensor in ([source] if _is_tensor(source) else source)]


def require(kind: type[_List], descs: object) -> _List:
    if not isinstance(descs, kind):
        raise TypeError(f"expected a {kind.__name__}, and not {type(descs).__name__}")
    return descs


class _DescriptorUnpickler(pickle.Unpickler):
    """Serialised descriptors come from peers, and a plain `pickle.loads` would run any code that they name."""

    def find_class(self, module: str, name: str) -> Any:
        for kind in (nixlXferDList, nixlRegDList, nixlRemoteDList):
            if (module, name) == (kind.__module__, kind.__name__):
                return kind
        raise pickle.UnpicklingError(f"serialised descriptors name {module}.{name}, which is no list of weft.nixl")


def deserialize(serialized: bytes) -> Any:
    return _DescriptorUnpickler(io.BytesIO(serialized)).load()
