"""Puts back the files that a restarted script writes on its way back to where it was.

That way leads through code that has run before, now with newer weights, so a checkpoint that it
saves would be wrong. We let the script do as it likes, since it may read or rename what it has
written. But each file first gets a hard link in a hidden folder, from which it is put back.

`Undo` runs in a rank, in an audit hook on the thread that trains. The links are listed in the
node's memory, so the next attempt or the launcher can `recover` them if the rank is killed
meanwhile. This imports no torch.
"""

import builtins
import contextlib
import functools
import hashlib
import io
import json
import os
import shutil
import stat
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from adjourn._keep import slots
from adjourn._keep.catalog import UNDO, Header
from adjourn._keep.slots import Memory
from adjourn._os import frames, internals, writers
from adjourn._os.errors import suppress_system_errors
from adjourn._torch import contract, patch

# A file that is written inside these functions or packages is taken for a cache, such as a compiled
# kernel, and is left alone.
_CACHING = {"_call_impl", "_engine_run_backward", "_next_data"}
_COMPILERS = "torch/_dynamo/convert_frame", "torch/_inductor", "triton/"
_NO_FOLDER = None, -1  # the values of `dir_fd` in an audit event if none was passed


class Undo:
    """Sets aside each file that repeated code is about to change, and puts it back afterwards."""

    def __init__(self, memory: Memory, header: Header) -> None:
        self._memory, self._header = memory, header._replace(kind=UNDO)
        self._links: dict[str, str | None] = {}  # by path; None for a file that did not exist
        self._muted: list[tuple[weakref.ref[Any], int]] = []  # with a copy of the real descriptor
        self._watching, self._is_busy = contextlib.ExitStack(), False
        self.inexact: list[str] = []

    def watch(self, is_repeated: Callable[[], bool]) -> None:
        """Begins to watch this thread's file calls.

        `is_repeated` says whether the code that runs now has run before.
        """
        self._is_repeated, self._pid = is_repeated, os.getpid()
        self._thread = internals.thread_id()
        self._memory.group(UNDO, self._header.rank)  # now, while the launcher surely answers
        enter = self._watching.enter_context
        enter(internals.audit_hook(self._on_event))
        enter(self._muting_logs())
        # These two open their file in native code, which raises no audit event.
        writer = sys.modules["torch.serialization"]._open_zipfile_writer_file
        enter(patch.wrapped(writer, "__init__", self._before_native_write))
        if safetensors := sys.modules.get("safetensors.torch"):
            enter(
                contract.wrapped(
                    contract.SAFETENSORS, safetensors, "serialize_file", self._before_native_write
                )
            )

    def _applies(self) -> bool:
        """Whether this file call is from repeated code, and not from a cache, an import or us."""
        if self._is_busy or (os.getpid(), internals.thread_id()) != (self._pid, self._thread):
            return False
        is_in_library = True  # further out, the script itself may be a module that is imported
        for frame in frames.outwards(internals.frame()):
            code = frame.f_code
            is_in_library &= frames.owner_of(code.co_filename) != frames.USER
            if code.co_name in _CACHING or (is_in_library and internals.is_import(frame)):
                return False
            if (frames.installed_name(code.co_filename) or "").startswith(_COMPILERS):
                return False
        with self._busy():
            return self._is_repeated()

    @contextlib.contextmanager
    def _busy(self) -> Iterator[None]:
        """Keeps our own file calls from being watched."""
        self._is_busy = True
        try:
            yield
        finally:
            self._is_busy = False

    def _before_native_write(self, write: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._on_event("open", (args[1] if args[1:] else kwargs.get("filename"), "w", os.O_TRUNC))
        return write(*args, **kwargs)

    def _on_event(self, event: str, args: tuple[Any, ...]) -> None:
        """Protects the files that an audit event is about to overwrite, rename or remove."""
        is_rewritten = event == "open" and args[2] & (os.O_TRUNC | os.O_EXCL)
        if event in ("os.rename", "os.link", "os.symlink") and args[-1] in _NO_FOLDER:
            paths = args[:2] if event == "os.rename" else args[1:2]
        elif is_rewritten or (event in ("os.remove", "shutil.rmtree") and args[-1] in _NO_FOLDER):
            paths = args[:1]
        elif event == "shutil.rmtree":  # Python 3.10 gives no descriptor
            paths = args[:1]
        else:
            return
        if not all(isinstance(each, str | bytes | os.PathLike) for each in paths):
            return
        if self._applies():
            with self._busy():
                self._protect(
                    [*map(os.fsdecode, paths)], bool(is_rewritten and args[2] & os.O_TRUNC)
                )

    def _protect(self, paths: list[str], is_truncated: bool) -> None:
        """Links each path that has no link yet. For a folder, it links the files inside."""
        whole = [os.path.realpath(each) if is_truncated else _absolute(each) for each in paths]
        inside = [os.path.relpath(each, whole[0]) for each in _files_in(whole[0])]
        for path in [os.path.join(top, name) for top in whole for name in inside] or whole:
            try:
                if path not in self._links:
                    self._link(path)
                link = self._links.get(path)
                if is_truncated and link and os.path.samefile(path, link):
                    os.unlink(path)  # or the link would be truncated too
            except FileNotFoundError:  # another rank has been here first
                continue
            except OSError as error:
                self.inexact.append(
                    f"{path} was written again, and not put back ({error.strerror})"
                )

    def _link(self, path: str) -> None:
        if not os.path.lexists(path):
            self._links[path] = None
        elif os.path.islink(path) or stat.S_ISREG(os.stat(path).st_mode):
            name = f".adjourn-undo-{self._header.run}"
            self._links[path] = _set_aside(path, name, lambda link: self._record({path: link}))
            self._record({})

    def _record(self, coming: dict[str, str]) -> None:
        """Lists the links in memory, together with those that are about to be made."""
        links = {path: link for path, link in self._links.items() if link} | coming
        self._memory.put(self._header, json.dumps(links).encode())

    @contextlib.contextmanager
    def _muting_logs(self) -> Iterator[None]:
        """Replaces `open`, so that what repeated code appends to a file is dropped.

        To cut it off afterwards could lose the lines of other processes.
        """
        real = builtins.open

        def muting(file: Any, mode: Any = "r", *args: Any, **kwargs: Any) -> Any:
            opened = real(file, mode, *args, **kwargs)
            if mode in ("a", "ab", "at") and not isinstance(file, int) and self._applies():
                self._muted.append((weakref.ref(opened), os.dup(opened.fileno())))
                os.dup2(nowhere := slots.new_memfd("muted"), opened.fileno(), inheritable=False)
                os.close(nowhere)
            return opened

        switch: Any = functools.partial(muting)  # which, like the built-in, never becomes a method
        vars(builtins)["open"] = vars(io)["open"] = switch
        try:
            yield
        finally:
            switch.__setstate__((real, (), None, None))
            for names in vars(builtins), vars(io):
                names["open"] = real if names["open"] is switch else names["open"]

    def stop(self) -> list[str]:
        """Stops watching, unmutes the logs, and returns the files that this rank has made."""
        self._watching.close()
        while self._muted:
            reference, descriptor = self._muted.pop()
            if (file := reference()) is not None and not file.closed:
                file.flush()
                os.dup2(descriptor, file.fileno(), inheritable=False)
            os.close(descriptor)
        for path in writers.Writers(all_are_new=True).paths() if self._links else ():
            _drop(self._links.pop(path, None))  # a log that the script has just begun
        return [path for path, link in self._links.items() if link is None]

    def put_back(self, made: list[str]) -> None:
        """Puts back the old files, and removes those in `made`.

        `made` should have the new files of all ranks on this host, since one that another rank has
        made may have seemed old to this one.
        """
        for path, link in self._links.items():
            if path in made:
                _drop(link)
                with suppress_system_errors():  # it was renamed, or another rank has removed it
                    # An empty file is only a marker, and has nothing wrong in it.
                    if os.path.getsize(path):
                        os.unlink(path)
            elif link:
                _put_back(path, link)
        self._forget()

    def let_stand(self) -> None:
        """Drops the links and keeps what the script wrote, since it ended before it came back."""
        self.stop()
        for link in self._links.values():
            _drop(link)
        self._forget()

    def _forget(self) -> None:
        had_links, self._links = any(self._links.values()), {}
        if had_links:
            self._record({})


@contextlib.contextmanager
def naming_logs(first: float, last: float, say: Callable[[str], None]) -> Iterator[None]:
    """Names each log that the script opens to append, if it was last written between those times.

    The code below the kept place runs again, so such a log may get the same lines twice.
    """
    named = set()

    def on_event(event: str, args: tuple[Any, ...]) -> None:
        if event == "open" and args[2] & os.O_APPEND and not isinstance(args[0], int):
            with suppress_system_errors():  # it is new
                if (
                    first <= os.path.getmtime(path := os.fsdecode(args[0])) <= last
                    and path not in named
                ):
                    named.add(path)
                    say(f"{path} may have its last lines twice, since their code runs again")

    with internals.audit_hook(on_event):
        yield


def recover(memory: Memory) -> None:
    """Puts back what the ranks that were killed on their way back had overwritten."""
    for header in memory.entries():
        if header.kind == UNDO and (slot := memory.find(header)):
            for path, link in json.loads(slot.read(header.length)).items():
                _put_back(path, link)
            memory.discard(header, frees_memory=False)


def _absolute(path: str) -> str:
    """Returns the path with symlinks resolved, except for one at its end."""
    folder, name = os.path.split(os.path.abspath(path))
    return os.path.join(os.path.realpath(folder), name)


def _files_in(top: str) -> list[str]:
    walk = () if os.path.islink(top) else os.walk(top)
    return [os.path.join(folder, name) for folder, _, names in walk for name in names]


def _set_aside(path: str, name: str, announce: Callable[[str], None]) -> str:
    """Makes a hard link to the file in a hidden folder called `name`, and returns the link's path.

    That folder is as far from the file as its file system allows, since the script may list the
    file's own. It is private, since that one may be. `announce` is called with each link before it
    is tried, so that a kill leaves none that is not listed.
    """
    beside = os.path.dirname(path)
    digest = hashlib.sha256(os.fsencode(path)).hexdigest()[:16]
    for parent in os.getcwd(), os.path.dirname(beside), beside:
        link = os.path.join(parent, name, f"{digest}-{os.path.basename(path)}"[:200])
        announce(link)
        try:
            os.makedirs(os.path.dirname(link), 0o700, exist_ok=True)
            os.link(path, link, follow_symlinks=False)
        except FileExistsError:  # another rank has made it
            return link
        except OSError:
            _drop(link)
        else:
            return link
    os.makedirs(os.path.dirname(link), 0o700, exist_ok=True)  # the file system has no hard links
    os.replace(shutil.copy2(path, f"{link}.tmp", follow_symlinks=False), link)
    return link


def _put_back(path: str, link: str) -> None:
    with contextlib.suppress(FileNotFoundError):  # another rank has done it
        os.makedirs(os.path.dirname(path), exist_ok=True)
        os.replace(link, path)
    _drop(link)  # a rename does nothing if both names are one file's


def _drop(link: str | None) -> None:
    """Removes a link, and its hidden folder if that is then empty."""
    if link:
        with suppress_system_errors():  # it has gone already
            os.unlink(link)
        with suppress_system_errors():  # it has other links in it
            os.rmdir(os.path.dirname(link))
