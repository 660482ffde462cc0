"""Moves the contents of slots between ranks that share no memory, over TCP and with checksums.

Each such rank runs a `Server`, with a thread for each connection. A `Client` puts notes, shards and
records there, and reads them from there at a restore. A launcher whose node leaves the job hands
its slots over in the same way.

A connection begins with a challenge each way, by which both ends prove that they have the server's
seal. So a stranger can neither call a server, nor collect copies at the port of one that has died.
What follows is not encrypted, just as the gradients in torch's own connections are not.

This uses plain sockets, since a collective would wait for the receiver's main thread, and since a
receive that stays posted would look like a deadlock.
"""

import contextlib
import errno
import hmac
import os
import select
import socket
import struct
from collections.abc import Callable, Iterator

from adjourn._keep import catalog
from adjourn._keep.catalog import HEADER_BYTES, NOTES, Header, Refused
from adjourn._keep.slots import CHUNK_BYTES, Memory, Slot
from adjourn._os import clock, debug, sync, threads
from adjourn._os.crc import crc32
from adjourn._os.seal import TAG_BYTES, Seal

_PUT, _GET = b"P", b"G"
_YES, _NO = b"Y", b"N"
_REQUEST = struct.Struct(f"<c{HEADER_BYTES}sqq")  # with a start and a length
_CHECKSUM = struct.Struct("<I")
_CONNECT_SECONDS, _LOOK_SECONDS = 10.0, 0.1
_DRAIN_SECONDS, _SILENCE_SECONDS = 2.0, 60.0
_MOST_UNPROVEN = 64  # callers at a time, each of which takes a thread and a descriptor
_PROBE_SECONDS = 10  # of idleness. The probes keep a firewall from dropping the connection.
_UNANSWERED_SECONDS = 15  # after which the kernel gives up on one that was dropped all the same


class _CheckedStream:
    """A connection that keeps a CRC-32 of all that passes in either direction.

    With `is_cancelled`, a wait ends when that returns True, or after a long silence. Without it, a
    wait has no limit.
    """

    def __init__(self, connection: socket.socket, is_cancelled: Callable[[], bool] | None) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option in socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL:
            connection.setsockopt(socket.IPPROTO_TCP, option, _PROBE_SECONDS)
        connection.settimeout(_LOOK_SECONDS if is_cancelled else None)
        self.socket, self._is_cancelled = connection, is_cancelled or threads.never
        self._checksum = 0

    def _move(self, call: Callable[[memoryview], int], view: memoryview) -> None:
        """Repeats a send or a receive until all of `view` is done."""
        silence = 0.0  # counted in waits, since the clock goes on while the job is paused
        while view:
            try:
                count = call(view)
            except TimeoutError as error:
                if error.errno or error.args != ("timed out",) or self._is_cancelled():
                    raise
                if (silence := silence + _LOOK_SECONDS) > _SILENCE_SECONDS:
                    raise Refused(f"the other rank was silent for {silence:.0f} s") from None
                continue
            if not count:
                raise ConnectionResetError("the other rank has hung up")
            view, silence = view[count:], 0.0

    def send(self, data: bytes | memoryview) -> None:
        self._checksum = crc32(data, self._checksum)
        self._move(lambda view: self.socket.send(view, socket.MSG_NOSIGNAL), memoryview(data))

    def receive_into(self, view: memoryview) -> None:
        self._move(self.socket.recv_into, view)
        self._checksum = crc32(view, self._checksum)

    def receive(self, length: int) -> bytes:
        data = bytearray(length)
        self.receive_into(memoryview(data))
        return bytes(data)

    def send_last(self, data: bytes = b"") -> None:
        """Sends `data`, and then the checksum of all that has passed since the last checksum."""
        self.send(data + _CHECKSUM.pack(crc32(data, self._checksum)))
        self._checksum = 0

    def verify(self) -> None:
        """Receives the other side's checksum, and raises Refused if it differs from ours."""
        expected = _CHECKSUM.pack(self._checksum)
        if self.receive(_CHECKSUM.size) != expected:
            raise Refused("it was damaged on its way from another node")
        self._checksum = 0

    def send_from(self, slot: Slot, entry: Header, start: int, length: int) -> None:
        """Sends a range of a slot and the checksum, which is withheld if it was overwritten."""
        for offset, view in _chunks(start, length):
            slot.read_into(offset, view)
            self.send(view)
        slot.require(entry)
        self.send_last()


def _chunks(start: int, length: int) -> Iterator[tuple[int, memoryview]]:
    """Yields the offset of each chunk of a range, with a buffer that is reused for all of them."""
    buffer = memoryview(bytearray(min(length, CHUNK_BYTES)))
    for offset in range(0, length, CHUNK_BYTES):
        yield start + offset, buffer[: length - offset]


def _prove(
    connection: socket.socket, seal: Seal, is_server: bool, is_cancelled: Callable[[], bool]
) -> None:
    """Exchanges challenges and their answers. Raises unless the other end has the seal too."""
    stream, own = _CheckedStream(connection, is_cancelled), os.urandom(TAG_BYTES)
    stream.send(own)
    theirs = stream.receive(TAG_BYTES)
    stream.send(seal.tag(f"{is_server} {own.hex()} {theirs.hex()}"))
    expected = seal.tag(f"{not is_server} {theirs.hex()} {own.hex()}")
    if not hmac.compare_digest(stream.receive(TAG_BYTES), expected):
        raise ConnectionRefusedError(errno.ECONNREFUSED, "the other end is not of this job")


class Server:
    """Stores other ranks' entries in `memory`, and serves them, for whoever has the seal."""

    def __init__(
        self, memory: Memory, listener: socket.socket, seal: Seal, say: Callable[[str, str], None]
    ) -> None:
        """Takes the listening socket over."""
        self._memory, self._listener, self._seal, self._say = memory, listener, seal, say
        self.port = listener.getsockname()[1]
        self._is_closed = False
        self._unproven: set[socket.socket] = set()
        self._served: dict[socket.socket, threads.Task[None]] = {}
        # The connection that has last begun to send an entry, for each kind and rank.
        self._senders: dict[tuple[str, int], _CheckedStream] = {}
        self._on_error = threads.warn("keep()'s server", "a second copy may be missing")
        self._accepting = threads.background(self._accept, self._on_error)

    def _accept(self) -> None:
        with self._listener:
            while not self._is_closed:
                if len(self._unproven) >= _MOST_UNPROVEN:
                    sync.sleep(_LOOK_SECONDS / 10)
                    continue
                try:
                    self._start(self._listener.accept()[0])
                except (OSError, threads.ThreadStartError) as error:
                    # A lack of descriptors or threads may pass. The other two errors are for good.
                    if getattr(error, "errno", None) in (errno.EBADF, errno.ENOTSOCK):
                        return
                    debug.log("cannot accept a connection for kept state: %s", error)
                    sync.sleep(0 if self._is_closed else _LOOK_SECONDS)

    def _start(self, connection: socket.socket) -> None:
        self._served = {each: task for each, task in self._served.items() if not task.wait(0)}
        self._unproven.add(connection)
        try:
            task = threads.background(lambda: self._serve(connection), self._on_error)
        except threads.ThreadStartError:
            self._unproven.discard(connection)
            connection.close()
            raise
        self._served = {**self._served, connection: task}

    def _serve(self, connection: socket.socket) -> None:
        due = clock.now() + _CONNECT_SECONDS
        with connection:
            try:
                try:
                    _prove(connection, self._seal, True, lambda: clock.now() > due)
                finally:
                    self._unproven.discard(connection)
                stream = _CheckedStream(connection, None)
                while True:
                    self._answer(stream)
            except Refused as reason:
                self._say(f"a second copy of the state is missing, since {reason}", "no mirror")
            except OSError as error:
                debug.log("a connection for kept state has ended: %s", error)

    def _answer(self, stream: _CheckedStream) -> None:
        """Serves one request, which reads a range of an entry or stores a whole one."""
        verb, header, start, length = _REQUEST.unpack(stream.receive(_REQUEST.size))
        stream.verify()
        (entry,) = catalog.unpack(header)
        if verb == _GET:
            slot = self._memory.find(entry)
            if not length and slot and (held := slot.entry()):
                is_as_good = held.since <= entry.since and entry.turn <= held.turn
                slot = slot if is_as_good and held.base == entry.base else None
            stream.send(_YES if slot else _NO)
            return stream.send_from(slot, entry, start, length) if slot else stream.send_last()
        entry, place = entry._replace(is_aside=False, is_held=False), (entry.kind, entry.rank)
        slot, self._senders[place] = self._memory.slot_for(entry), stream

        def require_latest() -> None:
            """Raises if a later connection has taken over, whose copy our late data would spoil."""
            if self._senders[place] is not stream:
                raise ConnectionResetError(errno.ECONNRESET, "a later connection has taken over")

        slot.begin(entry.length)
        for offset, view in _chunks(0, entry.length):
            stream.receive_into(view)
            require_latest()
            slot.write(offset, view)
        stream.verify()
        require_latest()
        slot.set_header(entry)
        if entry.kind not in NOTES:
            stream.send_last(_YES)

    def hang_up(self) -> None:
        """Stops taking connections and data. What has arrived by now is still read."""
        self._is_closed = True
        for each in self._listener, *self._served:
            with contextlib.suppress(OSError):  # it is closed already
                each.shutdown(socket.SHUT_RD)

    def drain(self) -> None:
        """Hangs up, and waits briefly until what has arrived is stored."""
        self.hang_up()
        tasks = self._accepting, *self._served.values()
        threads.poll(lambda: all(task.wait(0) for task in tasks), _DRAIN_SECONDS)


class Client:
    """A connection to another rank's server, for one thread at a time. An error closes it."""

    def __init__(
        self, address: tuple[str, int], seal: Seal, is_cancelled: Callable[[], bool]
    ) -> None:
        connection = socket.create_connection(address, _CONNECT_SECONDS)
        self.close = connection.close
        try:
            limit = socket.TCP_USER_TIMEOUT, 1000 * _UNANSWERED_SECONDS
            connection.setsockopt(socket.IPPROTO_TCP, *limit)
            _prove(connection, seal, False, is_cancelled)
        except BaseException:
            self.close()
            raise
        self._stream = _CheckedStream(connection, is_cancelled)
        self._poll = select.poll()
        self._poll.register(connection, select.POLLIN)

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @contextlib.contextmanager
    def _request(
        self, verb: bytes, entry: Header, start: int, length: int
    ) -> Iterator[_CheckedStream]:
        try:
            self._stream.send_last(_REQUEST.pack(verb, entry.pack(), start, length))
            yield self._stream
        except BaseException:
            self.close()
            raise

    def put_note(self, entry: Header, data: bytes) -> None:
        """Sends a note, and returns as soon as it has left. It waits for no answer."""
        if self._poll.poll(0):  # it has hung up, yet a send would succeed and lose the note
            self.close()
            raise ConnectionResetError(errno.ECONNRESET, "the connection was closed")
        with self._request(_PUT, entry, 0, 0) as stream:
            stream.send_last(data)

    def put_record(self, entry: Header, data: bytes) -> None:
        """Sends a record, and returns once the other node has it."""
        with self._request(_PUT, entry, 0, 0) as stream:
            stream.send_last(data)
            stream.receive(len(_YES))
            stream.verify()

    def put_shard(self, slot: Slot) -> None:
        """Sends the shard or the base in a slot, and returns once the other node has all of it."""
        if (entry := slot.entry()) is None:
            raise Refused("it is no longer in memory")
        with self._request(_PUT, entry, 0, 0) as stream:
            stream.send_from(slot, entry, 0, entry.length)
            stream.receive(len(_YES))
            stream.verify()

    def read_into(self, entry: Header, start: int, view: memoryview) -> None:
        """Fills `view` from the other node's entry, beginning at the offset `start`."""
        if not self._get(entry, start, view):
            raise Refused("the node that had it has it no longer")

    def has(self, entry: Header) -> bool:
        """Whether the other node holds that entry, for all of its turns."""
        return self._get(entry, 0, memoryview(b""))

    def _get(self, entry: Header, start: int, view: memoryview) -> bool:
        with self._request(_GET, entry, start, len(view)) as stream:
            if is_there := stream.receive(len(_YES)) == _YES:
                stream.receive_into(view)
            stream.verify()
        return is_there
