"""Reads one Python file or notebook for `adjourn check`, and parses it when it is needed."""

import ast
import codecs
import contextlib
import re
import symtable
import sys
import tokenize
import warnings
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from adjourn._check.findings import Unreadable
from adjourn._check.inputs import notebook, syntax

MAX_CODE_MIB, MAX_NOTEBOOK_MIB = 4, 64
TOO_DEEP = "nested too deeply to check. Flatten the code, or exclude the file."
_NOQA = re.compile(r"#\s*noqa\b(?:\s*:\s*(?P<codes>[A-Z]+\d+(?:[\s,]+[A-Z]+\d+)*)|(?!\s*:))", re.I)


@dataclass(eq=False)
class Source:
    """The code of one file. That of a notebook is all of its code cells, joined."""

    path: Path
    saved: str  # decoded, with the file's own line ends
    encoding: str
    cell_lines: tuple[tuple[int, int], ...] = ()  # in a notebook, each line's cell and place in it
    _mentioned: dict[str, bool] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def text(self) -> str:
        """The code, with every line end turned into a newline."""
        return self.saved.replace("\r\n", "\n").replace("\r", "\n")

    @cached_property
    def _lines(self) -> list[str]:
        return self._parsed[1].split("\n")

    @cached_property
    def _comments(self) -> dict[int, str]:
        return syntax.comments(self.text)

    @cached_property
    def _parsed(self) -> tuple[ast.Module, str]:
        """The syntax tree, and the text that it came from, which is lowered if that was needed."""
        try:
            try:
                return _parse(self.text), self.text
            except SyntaxError:
                lowered = syntax.lower(self.text)
                return _parse(lowered), lowered
        except SyntaxError as error:
            raise self._explain(error) from error
        except (RecursionError, MemoryError) as error:
            raise Unreadable(TOO_DEEP) from error
        except ValueError as error:
            raise Unreadable(f"cannot parse: {error}. Fix the file, or exclude it.") from error

    def _explain(self, error: SyntaxError) -> Unreadable:
        cell, line = self.cell_and_line(error.lineno or 1)
        reason = f"cannot parse{f' cell {cell}' if cell else ''}: {error.msg}"
        return Unreadable(f"{reason}. Fix the file, or exclude it.", line, error.offset or 1)

    def tree(self) -> ast.Module:
        """Returns the syntax tree. Raises `Unreadable` if the code cannot be parsed."""
        return self._parsed[0]

    def validate(self) -> None:
        """Raises what `tree` would, in half the time, since `symtable` builds no Python objects."""
        # After any of these, the full parse below decides, and words the error.
        with contextlib.suppress(SyntaxError, ValueError, RecursionError, MemoryError):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                symtable.symtable(self.text, "<checked>", "exec")
            return
        self.tree()

    def mentions(self, word: str) -> bool:
        """True if the text contains `word`. Cached, as it is asked for each function or call."""
        if word not in self._mentioned:
            self._mentioned[word] = word in self.text
        return self._mentioned[word]

    def cell_and_line(self, line: int) -> tuple[int, int]:
        """Returns the cell and the line within it for a line of `text`. A plain file has cell 0."""
        if not self.cell_lines:
            return 0, line
        return self.cell_lines[min(line, len(self.cell_lines)) - 1]

    def column(self, node: ast.expr | ast.stmt | ast.alias) -> int:
        """Returns a node's column in characters from 1. `ast` counts bytes from 0."""
        return len(self._lines[node.lineno - 1].encode()[: node.col_offset].decode()) + 1

    def is_silenced(self, node: ast.expr | ast.stmt, code: str) -> bool:
        """True if a `noqa` comment on any line of the node covers this rule.

        Any line counts because formatters move a trailing comment to a call's last line.
        """
        for line in range(node.lineno, (node.end_lineno or node.lineno) + 1):
            for found in _NOQA.finditer(self._comments.get(line, "")):
                if not found["codes"] or code in re.split(r"[\s,]+", found["codes"].upper()):
                    return True
        return False


def _parse(text: str) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # bad escapes and the like are another linter's business
        # On 3.10, `ast.parse` overflows the C stack on a very long chain; `symtable` raises.
        if sys.version_info < (3, 11):
            with contextlib.suppress(SyntaxError):
                symtable.symtable(text, "<checked>", "exec")
        return ast.parse(text)


def _decode(data: bytes) -> tuple[str, str]:
    """Returns a file's text and its encoding, which is detected as Python does it."""
    try:
        if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            encoding = "utf-16-le" if data.startswith(codecs.BOM_UTF16_LE) else "utf-16-be"
            raise Unreadable(f"saved as {encoding}, which Python cannot run. Save it as UTF-8.")
        encoding, _ = tokenize.detect_encoding(iter(data.splitlines(keepends=True)).__next__)
        return data.decode(encoding), encoding
    except (SyntaxError, UnicodeError, LookupError) as error:
        raise Unreadable(
            f"cannot decode: {error}. Save it as UTF-8, or name its encoding in a coding line."
        ) from error


def _check_size(size: int, mebibytes: int) -> None:
    if size > mebibytes << 20:
        raise Unreadable(f"larger than the limit of {mebibytes} MiB. Split it, or exclude it.")


def read(path: Path) -> Source:
    """Reads a file without parsing its code. Raises `Unreadable` if it cannot or it is too big."""
    limit = MAX_NOTEBOOK_MIB if path.suffix.lower() == ".ipynb" else MAX_CODE_MIB
    try:
        if not path.is_file():  # opening a pipe would block
            raise Unreadable("not a regular file. Remove it, or exclude it.")
        _check_size(path.stat().st_size, limit)
        data = path.read_bytes()
    except OSError as error:
        raise Unreadable(f"cannot read: {error.strerror}. Fix that, or exclude it.") from error
    if path.suffix.lower() != ".ipynb":
        return Source(path, *_decode(data))
    texts = notebook.cells(data)
    _check_size(sum(map(len, texts.values())), MAX_CODE_MIB)
    cells = {number: notebook.without_magics(text) for number, text in texts.items()}
    text = "".join(f"{line}\n" for lines in cells.values() for line in lines)
    places = tuple((cell, at + 1) for cell, lines in cells.items() for at in range(len(lines)))
    return Source(path, text, "utf-8", places)
