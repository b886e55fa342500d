import sys
from collections.abc import Callable, Generator, Iterable, Mapping
from pathlib import PurePath
from typing import Any, Generic, Literal, Protocol, Self, SupportsIndex, TypeAlias, TypeVar, final, overload

from .errors import Error
from .records import ActiveMessage, Message, Metrics, Note, OwnedMessage, Setting, Timing, Transport

if sys.version_info >= (3, 12):
    from collections.abc import Buffer as _Bytes
else:
    _Bytes: TypeAlias = Any  # Before 3.12 a type cannot say that it has the buffer protocol.

__version__: str

_T_co = TypeVar("_T_co", covariant=True)

class _Tensor(Protocol):
    def __dlpack_device__(self) -> tuple[Any, int]: ...

class _CudaArray(Protocol):
    @property
    def __cuda_array_interface__(self) -> dict[str, Any]: ...

class _TorchStorage(Protocol):
    def untyped(self) -> Any: ...

class _TorchStream(Protocol):
    def query(self) -> bool: ...

class _CudaStream(Protocol):
    def __cuda_stream__(self) -> tuple[int, int]: ...

_Buffer: TypeAlias = Slice | _Tensor | _CudaArray | _TorchStorage | _Bytes
_Stream: TypeAlias = int | _TorchStream | _CudaStream
_Indices: TypeAlias = SupportsIndex | slice | Iterable[SupportsIndex] | _Tensor
_Access: TypeAlias = Literal["none", "read", "write", "read_write"]
_Note: TypeAlias = SupportsIndex | str | bytes
_Priority: TypeAlias = Literal["urgent", "background"] | None
_Settings: TypeAlias = str | int | float | PurePath | list[str] | tuple[str, ...]

@final
class Future(Generic[_T_co]):
    """The outcome of an operation. Await it, or call `wait`. Any thread may use it, any number of times.

    If it is dropped, the operation goes on and its buffers stay alive. But one that only waits for a value, such as
    `accept`, `next_note` or a receive without a buffer, is cancelled.
    """

    def wait(self, timeout: float | None = None) -> _T_co:
        """Blocks without the GIL, then gives the value or raises. After `timeout` seconds it stops the operation."""

    def done(self, within: float = 0.0) -> bool:
        """Says whether it has finished, after waiting at most `within` seconds. The operation goes on either way."""

    def error(self) -> Error | None:
        """Its failure, if it has finished with one."""

    def timing(self) -> Timing:
        """For a put or a read: waits as `wait` does, then gives its bytes and its time from call to completion."""

    def cancel(self) -> None:
        """Asks it to stop. It fails with `Cancelled` once nothing can touch its buffers, unless it finishes first."""

    def timeout(self, seconds: float) -> Self:
        """Sets a deadline: like `cancel` after that long, but with `TimedOut`."""

    def hold_up(self, stream: _Stream, limit: float = 30.0) -> Self:
        """Has the work that is given to a CUDA stream from now on wait until it has finished. Returns at once.

        The stream goes on after a failure too, so `wait` before you trust what it computed. The operation is stopped
        after `limit` seconds, and no longer by dropping the future. A stream that is being captured is refused.
        """

    def add_done_callback(self, callback: Callable[[Self], object]) -> None:
        """Has the callback thread call `callback(future)` when it has finished."""

    def __await__(self) -> Generator[Any, None, _T_co]: ...
    def send(self, value: None) -> Any:
        """This and the next two are for asyncio, to which they make it a coroutine that a task can run."""

    def throw(self, error: BaseException) -> Any: ...
    def close(self) -> None: ...
    def _unseen_error(self) -> Error | None: ...
    def _notify(self, queue: _Queue, listener: object) -> None: ...

@final
class OwnContext:
    """Until it is closed or dropped, Weft's work on GPUs gets past streams that wait for it. `hold_up` needs none."""

    def __init__(self, gpu: int) -> None: ...
    def close(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *args: object) -> None: ...

class Slice:
    """Bytes of a region, which it keeps alive. In host memory it has the buffer protocol."""

    @property
    def offset(self) -> int: ...
    @property
    def address(self) -> int:
        """Of its first byte, on the host or on a GPU."""

    def slice(self, offset: int, size: int) -> Slice: ...
    def __getitem__(self, range: _Range) -> Slice: ...
    def __len__(self) -> int: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

@final
class Region(Slice):
    """Memory that peers can reach, until it is released, or the program holds neither it nor its array."""

    @property
    def key(self) -> bytes:
        """Opens the whole region. Send it by any means."""

    def grant(self, offset: int = 0, size: int | None = None, access: _Access | None = None) -> Grant:
        """Opens part of the region until revoked."""

    def release(self) -> None:
        """Ends its key and its grants now."""

    def __enter__(self) -> Self: ...
    def __exit__(self, *args: object) -> None: ...

@final
class Grant:
    """A key for one request. Dropping it revokes it, and leaving its `with` block also waits for that."""

    @property
    def key(self) -> bytes: ...
    def revoke(self) -> Future[None]:
        """Finishes when nothing more can land or be read through it."""

    def __enter__(self) -> Self: ...
    def __exit__(self, *args: object) -> None: ...

class RemoteSlice:
    """Bytes of a peer's region."""

    @property
    def offset(self) -> int: ...
    @property
    def address(self) -> int:
        """Of its first byte, in its owner's process."""

    def slice(self, offset: int, size: int) -> RemoteSlice: ...
    def __getitem__(self, range: _Range) -> RemoteSlice: ...
    def __len__(self) -> int: ...

@final
class RemoteRegion(RemoteSlice):
    @property
    def access(self) -> _Access: ...

_Range: TypeAlias = slice

@final
class PageTable:
    """Where the pages of a cache lie."""

    def __init__(
        self,
        memory: Slice | Iterable[Slice],
        page_size: int,
        *,
        stride: int | None = None,
        count: int | None = None,
        dims: Mapping[str, int | tuple[int, int]] | None = None,
    ) -> None:
        """Each memory is a tensor with `dims`: sizes, or sizes and strides in bytes, outermost first.

        Without `dims`, each is a run of `count` pages, `stride` bytes apart: by default all that fit, back to back.
        """

    def add(
        self,
        memory: Slice,
        page_size: _Indices,
        *,
        stride: int | None = None,
        count: int | None = None,
        offsets: _Indices | None = None,
    ) -> None:
        """Appends a run, or a page at each of `offsets`. With those, `page_size` may be an array too."""

    @property
    def dims(self) -> dict[str, int]:
        """What `select` chooses from. The first is "tensor"."""

    @property
    def key(self) -> bytes:
        """The whole table, for a peer's `Context.import_table`."""

    def select(self, **choices: _Indices) -> Pages:
        """Chooses from the named dimensions, and takes the others whole. The indices are copied."""

    def __getitem__(self, indices: _Indices) -> Pages:
        """Chooses from runs by page number: a list, or an array or tensor of integers of any shape."""

    def __len__(self) -> int: ...

@final
class RemotePageTable:
    """The same for a peer's memory."""

    def __init__(
        self,
        memory: RemoteSlice | Iterable[RemoteSlice],
        page_size: int,
        *,
        stride: int | None = None,
        count: int | None = None,
        dims: Mapping[str, int | tuple[int, int]] | None = None,
    ) -> None:
        """Each memory is a tensor with `dims`: sizes, or sizes and strides in bytes, outermost first.

        Without `dims`, each is a run of `count` pages, `stride` bytes apart: by default all that fit, back to back.
        """

    def add(
        self,
        memory: RemoteSlice,
        page_size: _Indices,
        *,
        stride: int | None = None,
        count: int | None = None,
        offsets: _Indices | None = None,
    ) -> None:
        """Appends a run, or a page at each of `offsets`. With those, `page_size` may be an array too."""

    @property
    def dims(self) -> dict[str, int]:
        """What `select` chooses from. The first is "tensor"."""

    def select(self, **choices: _Indices) -> RemotePages:
        """Chooses from the named dimensions, and takes the others whole. The indices are copied."""

    def __getitem__(self, indices: _Indices) -> RemotePages:
        """Chooses from runs by page number: a list, or an array or tensor of integers of any shape."""

    def __len__(self) -> int: ...

@final
class PageGrant:
    """One key for scattered pages. Dropping it revokes it, and leaving its `with` block also waits for that."""

    @property
    def key(self) -> bytes:
        """For `Context.import_table`, which gives a table of just these pages."""

    def revoke(self) -> Future[None]: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *args: object) -> None: ...

@final
class Pages:
    def grant(self, access: _Access | None = None) -> PageGrant:
        """By default it gives what all the table's regions allow."""

    def __len__(self) -> int: ...

@final
class RemotePages:
    def __len__(self) -> int: ...

@final
class RegionList:
    """A region for each of many tensors, until it is released, or the program holds neither it nor a part of it."""

    @property
    def key(self) -> bytes:
        """Opens them all, in a peer's `Context.import_all`."""

    def pages(self, rows: Iterable[Iterable[SupportsIndex]] | _Tensor | None = None) -> Pages:
        """All their bytes in order, or what `rows` name. They must lie in host memory, or on one GPU.

        A row is `(index, offset, size)`, or `(index, offset, size, count, stride)` for `count` such pieces, in bytes.
        """

    def release(self) -> None:
        """Ends all the keys now."""

    def __getitem__(self, index: int) -> Slice: ...
    def __len__(self) -> int: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *args: object) -> None: ...

@final
class RemoteRegionList:
    """The same for a peer's tensors."""

    def pages(self, rows: Iterable[Iterable[SupportsIndex]] | _Tensor | None = None) -> RemotePages: ...
    def __getitem__(self, index: int) -> RemoteSlice: ...
    def __len__(self) -> int: ...

@final
class Metadata:
    """What a peer's `Worker.metadata` holds. Give it to `Worker.connect`."""

    @property
    def name(self) -> str: ...
    @property
    def address(self) -> str: ...
    @property
    def regions(self) -> dict[str, RemoteRegion]: ...
    @property
    def data(self) -> bytes: ...

@final
class Context:
    """The settings, and the memory and keys that all its workers serve."""

    def __init__(self, **settings: _Settings) -> None:
        """`Context(transports="tcp", paths=4)`. These win over the `WEFT_*` variables."""

    def allocate(self, size: int, access: _Access = "read_write") -> Region:
        """Zeroed host memory that peers on this host can map: the fastest kind."""

    def register(self, memory: _Buffer | tuple[int, int], access: _Access | None = None) -> Region:
        """Makes a region, without a copy, of a dense array or tensor, a storage, or `(address, length)`.

        The region has the bytes in the order that they lie in memory. By default peers get all that the memory allows.
        """

    def import_key(self, key: bytes | bytearray | memoryview | str) -> RemoteRegion:
        """Opens a key, or its `hex()`. Needs no connection."""

    def register_all(
        self, tensors: Iterable[_Buffer | tuple[int, int]] | Mapping[Any, _Buffer], access: _Access | None = None
    ) -> RegionList:
        """Registers contiguous tensors of any shapes, or each `(address, length)`, in one call and without a copy."""

    def import_all(self, key: _Bytes) -> RemoteRegionList: ...
    def page_table(
        self,
        tensors: _Buffer | Iterable[_Buffer] | Mapping[Any, _Buffer],
        dims: str | Iterable[str],
        access: _Access | None = None,
    ) -> PageTable:
        """Registers tensors of one shape. `dims` names their leading axes, and the other axes make a page."""

    def import_table(self, key: _Bytes) -> RemotePageTable: ...
    def import_metadata(self, blob: bytes | bytearray | memoryview) -> Metadata:
        """Opens what a peer's `Worker.metadata` gave. Needs no connection. A damaged blob raises `InvalidKey`."""

    def settings(self) -> dict[str, Setting]: ...
    def transports(self) -> dict[str, Transport]: ...
    def on_log(self, handler: Callable[[int, str], object] | None) -> None:
        """Gives log lines to `handler(level, text)`, such as a `logging.Logger`'s `log`, and not to standard error."""

@final
class Endpoint:
    """A connection. There is one object for each, and dropping it closes one that this side dialled.

    With `after`, an operation starts when the work now in that CUDA stream is done, and those posted later wait behind
    it. A CUDA tensor that is passed directly is ordered after its current stream without that.

    Urgent data goes ahead of the background's. Without a `priority`, an operation of up to 16 KiB is urgent.
    """

    @property
    def name(self) -> str:
        """The peer's `host:port`."""

    @property
    def peer_name(self) -> str:
        """The name of the peer's worker."""

    @property
    def alive(self) -> bool:
        """False once the worker knows that the connection has ended."""

    def send(
        self,
        tag: int,
        payload: _Buffer,
        *,
        sync: bool = False,
        priority: _Priority = None,
        after: _Stream | None = None,
    ) -> Future[None]:
        """Finishes when `payload` may be changed. With `sync`, only after a receive has matched it."""

    @overload
    def receive(self, tag: int | None = None, into: None = None, *, after: None = None) -> Future[OwnedMessage]:
        """`Worker.receive` from this peer alone."""

    @overload
    def receive(self, tag: int | None, into: _Buffer, *, after: _Stream | None = None) -> Future[Message]: ...
    def send_active(
        self,
        id: int,
        header: _Buffer,
        payload: _Buffer = b"",
        *,
        priority: _Priority = None,
        after: _Stream | None = None,
    ) -> Future[None]:
        """Runs the peer's handler for `id`."""

    def put(
        self,
        local: _Buffer | Pages | Iterable[tuple[Slice, RemoteSlice]] | Iterable[tuple[Pages, RemotePages]],
        remote: RemoteSlice | RemotePages | None = None,
        *,
        note: _Note | None = None,
        counter: RemoteSlice | None = None,
        amount: int = 1,
        visible: bool = False,
        priority: _Priority = None,
        after: _Stream | None = None,
    ) -> Future[None]:
        """Writes a buffer, pages or a list of pairs. Then hands the peer `note`, or adds `amount` to its `counter`.

        Finishes when the source may be changed. With `visible`, when the data and the signal have reached the peer.
        """

    def read(
        self,
        local: _Buffer | Pages | Iterable[tuple[Slice, RemoteSlice]] | Iterable[tuple[Pages, RemotePages]],
        remote: RemoteSlice | RemotePages | None = None,
        *,
        note: _Note | None = None,
        counter: RemoteSlice | None = None,
        amount: int = 1,
        priority: _Priority = None,
        after: _Stream | None = None,
    ) -> Future[None]:
        """The same the other way. Finishes when the data is here."""

    def notify(self, note: _Note, *, visible: bool = False) -> Future[None]:
        """Sends a note that speaks for no transfer. It waits only until aborted puts can no longer land."""

    def fetch_add(self, word: RemoteSlice, amount: int) -> Future[int]:
        """The atomics take 8 aligned bytes, and give the value from before."""

    def swap(self, word: RemoteSlice, value: int) -> Future[int]: ...
    def compare_swap(self, word: RemoteSlice, expected: int, desired: int) -> Future[int]: ...
    def flush(self) -> Future[None]:
        """Finishes when all earlier operations have reached the peer. Fails if a dropped put, read or atomic has."""

    def close(self) -> Future[None]:
        """Lets the operations in flight finish, and ends the connection."""

    def closed(self) -> Future[None]:
        """Finishes when the connection has ended, and fails if it was lost."""

    def explain(self) -> str:
        """The lanes and paths, and the protocol for each size."""

    def metrics(self) -> Metrics: ...

@final
class Listener:
    """It listens until it or its worker is closed, even if it is dropped."""

    @property
    def address(self) -> str:
        """The `host:port` for peers. For a listener on all addresses, it has one that other hosts can reach."""

    @property
    def port(self) -> int: ...
    def accept(self) -> Future[Endpoint]: ...
    def close(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *args: object) -> None: ...

@final
class Claim:
    """A message that no other receive can match any more. Dropping it discards the message."""

    @property
    def source(self) -> Endpoint: ...
    @property
    def tag(self) -> int: ...
    @property
    def size(self) -> int: ...
    def receive(self, into: _Buffer, *, after: _Stream | None = None) -> Future[Message]: ...
    def discard(self) -> None: ...

@final
class Worker:
    """Owns connections, and matches what arrives on them. Its thread never needs the GIL."""

    def __init__(
        self,
        context: Context | None = None,
        *,
        name: str | None = None,
        inline: bool = False,
        cpu: int | None = None,
        spin: float | None = None,
        on_peer_loss: Literal["fail_if_last", "fail_always", "keep_waiting"] = "fail_if_last",
    ) -> None:
        """An `inline` worker has no thread, and runs only in `wait` and `progress`. `spin` is in seconds.

        `on_peer_loss` says which losses make the waits that name no peer fail with `PeerLost`.
        """

    @property
    def context(self) -> Context: ...
    @property
    def name(self) -> str:
        """What peers see as `peer_name`. By default it is unique."""

    def listen(self, address: str = "127.0.0.1:0") -> Listener: ...
    def connect(self, address: str | Metadata, *, secret: str | None = None) -> Future[Endpoint]:
        """With metadata, fails with `WrongPeer` if another worker than the one that made it listens there now.

        `secret` is the listener's, and takes the place of this context's own secret or certificates.
        """

    def metadata(
        self, listener: Listener | str, regions: Mapping[str, Region | Grant] | None = None, data: _Buffer = b""
    ) -> bytes:
        """One blob with this worker's name, the listener's address, the regions' keys and `data`."""

    @overload
    def receive(
        self,
        tag: int | None = None,
        into: None = None,
        *,
        mask: int | None = None,
        source: Endpoint | None = None,
        after: None = None,
    ) -> Future[OwnedMessage]:
        """Takes the first message with `tag` in the bits of `mask`, or with any tag: as bytes, or `into` a buffer."""

    @overload
    def receive(
        self,
        tag: int | None,
        into: _Buffer,
        *,
        mask: int | None = None,
        source: Endpoint | None = None,
        after: _Stream | None = None,
    ) -> Future[Message]: ...
    def probe(
        self, tag: int | None = None, *, mask: int | None = None, source: Endpoint | None = None
    ) -> Future[Message | None]:
        """Describes the message that a receive would take now, if there is one, and leaves it."""

    def claim(
        self, tag: int | None = None, *, mask: int | None = None, source: Endpoint | None = None
    ) -> Future[Claim]:
        """Matches as a receive does, but leaves the payload until there is room for it."""

    def on_active_message(self, id: int, handler: Callable[[ActiveMessage], object] | None) -> None:
        """Sets or removes the handler for `id`. Handlers run one at a time on Weft's callback thread."""

    def on_active_header(self, id: int, handler: Callable[[bytes, Claim], object] | None) -> None:
        """The same, but with the header and a claim, so that the payload can land in the handler's own memory."""

    def on_peer_down(self, handler: Callable[[Endpoint, Error], object] | None) -> None:
        """Sets or removes the handler for each connection that is lost, or that the peer closes."""

    def next_note(self, *, source: Endpoint | None = None) -> Future[Note]: ...
    def notes(self) -> list[Note]:
        """Takes the notes that have arrived, and waits for none.

        A loss that would fail `next_note` is raised once, after the notes that came before it have been taken.
        """

    def wait_counter(self, counter: Slice, target: int, *, source: Endpoint | None = None) -> Future[int]:
        """Finishes, with the value seen, when signals or atomics have brought 8 aligned bytes to `target` or more."""

    def after(self, stream: _Stream) -> Future[None]:
        """Finishes when the work that is now in a CUDA stream has."""

    def progress(self, timeout: float = 0.0) -> bool:
        """Drives an inline worker, waiting up to `timeout` seconds for work, and says whether there was any."""

    def metrics(self) -> Metrics: ...
    def close(self) -> None:
        """Fails its unfinished operations with `Closed`, and ends its connections."""

    def __enter__(self) -> Self: ...
    def __exit__(self, *args: object) -> None: ...

def prometheus_text(*sources: Worker | Endpoint, **labels: str) -> str:
    """Their metrics now, in Prometheus's text format, with `labels` on every series."""

@final
class _Queue:
    def __init__(self) -> None: ...
    def fileno(self) -> int: ...
    def take(self) -> list[tuple[Any, tuple[Any, ...]]]: ...
    def wake(self) -> None: ...

class _AddressMap:
    def __init__(self, owner: str) -> None: ...
    def add(self, extent: tuple[int, ...], region: Slice | RemoteSlice) -> None: ...
    def remove(self, extent: tuple[int, ...]) -> None: ...
    def locate(self, memory_type: int, rows: Any) -> tuple[bytes, list[Any], list[Any]]: ...

class _PreparedList:
    def __init__(self, table: Any, extents: list[Any], size: int, runs: Any, rows: Any) -> None: ...

class _Inbox:
    def __init__(self, worker: Worker, token: int) -> None: ...
    def take(self) -> dict[str, list[bytes]]: ...
    def collect(self) -> None: ...

class _Peer:
    def __init__(self, name: str, token: int, endpoint: Endpoint) -> None: ...
    @property
    def name(self) -> str: ...
    @property
    def token(self) -> int: ...
    @property
    def endpoint(self) -> Endpoint: ...
    @property
    def memory(self) -> _AddressMap: ...
    def invalidate(self) -> None: ...

class _Transfer:
    """`weft.nixl.nixl_xfer_handle`. Dropping one without a release lets its transfer go on."""

    def _post(self, notification: bytes | str) -> str: ...
    def _state(self) -> str: ...
    def _wait(self, seconds_since_post: float) -> None: ...
    def _telemetry(self) -> tuple[int, ...]: ...
    def _check_peer(self) -> None: ...
    @property
    def _backend_name(self) -> str | None: ...
    def release(self) -> None: ...

class _Mover:
    def __init__(self) -> None: ...
    @property
    def memory(self) -> _AddressMap: ...
    @property
    def _remotes(self) -> dict[str, Any]: ...
    def _transfers_in(self, extents: Iterable[tuple[int, ...]]) -> list[Future[None]]: ...
    def notify(self, name: str | bytes, notification: bytes | str) -> None: ...
    def transfer_of_lists(
        self,
        agent: object,
        backend_name: str | None,
        is_read: bool,
        local: object,
        remote: object,
        name: str | bytes,
        notification: bytes | str,
    ) -> _Transfer: ...
    def transfer_of_indices(
        self,
        agent: object,
        backend_name: str | None,
        is_read: bool,
        local: object,
        local_indices: Any,
        remote: object,
        remote_indices: Any,
        notification: bytes | str,
        merges: bool,
    ) -> _Transfer: ...

def _list_of_triples(rows: object, memory_type: int | None) -> Any: ...
def _note_turn() -> None: ...
def _close_workers() -> None: ...
def _release_unheld(is_due: bool) -> None: ...
