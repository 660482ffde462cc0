"""Lets `adjourn check` read Python that is newer than the running interpreter. This is pure.

The new forms say nothing about process groups, so `lower` overwrites each with an older form of the
same width. Every line and column then stays where it was. `tokenize` cannot do this: before 3.12 it
loses its way in f-strings that reuse their own quotes. So this file has its own scanner for strings
and comments, which `comments` and `is_complete` use too.
"""

import re
from collections.abc import Iterator

_OPENING = r"""(?:(?<!\w)(?P<prefix>[rbuftRBUFT]{1,2}))?(?P<quote>'{3}|"{3}|'|")"""
_IN_CODE = re.compile(rf"(?P<comment>#[^\n]*)|{_OPENING}")
_IN_FIELD = re.compile(rf"(?P<comment>#[^\n]*)|{_OPENING}|[][(){{}}:]")
_IN_STRING = re.compile(r"""\\N\{[\w -]*\}|\\[^{}]|\{\{|[{'"\n]""")
_BRACES = re.compile(r"[{}]")
_BRACKETS = re.compile(r"[][(){}]")
_GENERIC = re.compile(r"\b(?:def|class|type)[ \t]+\w+[ \t]*(?=\[)")
_ALIAS = re.compile(r"(?:^|[;:])[ \t]*(type[ \t]+)\w+\s*(?:\\\n\s*)*=", re.MULTILINE)
_LAZY = re.compile(r"^[ \t]*(lazy[ \t]+(import|from))\b", re.MULTILINE)
_EXCEPT = re.compile(r"^[ \t]*except\b([^:]*):", re.MULTILINE)
_STARS_AND_BRACKETS = re.compile(r"[][(){}*]")


def _is_formatted(opening: re.Match[str]) -> bool:
    return bool(set((opening["prefix"] or "").lower()) & {"f", "t"})


def _string_end(text: str, opening: re.Match[str]) -> int:
    """Returns the offset at which a string ends, given the match of its opening quote."""
    quote, at = opening["quote"], opening.end()
    while found := _IN_STRING.search(text, at):
        at = found.end()
        if text.startswith(quote, found.start()):
            return found.start() + len(quote)
        if found[0] == "\n" and len(quote) == 1:
            return found.start()
        if found[0] == "{" and _is_formatted(opening):
            at = _field_end(text, at)
    return len(text)


def _field_end(text: str, at: int) -> int:
    """Returns the offset just after an f-string's `{...}` field, whose contents begin at `at`."""
    depth = 0
    while found := _IN_FIELD.search(text, at):
        at = _string_end(text, found) if found["quote"] else found.end()
        if depth == 0 and found[0] == "}":
            return at
        if depth == 0 and found[0] == ":":
            while (brace := _BRACES.search(text, at)) and brace[0] == "{":
                at = _field_end(text, brace.end())
            return brace.end() if brace else len(text)
        depth += (found[0] in ("(", "[", "{")) - (found[0] in (")", "]", "}"))
    return len(text)


def _literals(text: str) -> Iterator[tuple[re.Match[str], int]]:
    """Yields the opening match and the end offset of each comment and string."""
    at = 0
    while found := _IN_CODE.search(text, at):
        at = found.end() if found["comment"] else _string_end(text, found)
        yield found, at


def comments(text: str) -> dict[int, str]:
    """Returns the comment on each line that has one, by line number."""
    result, line, at = {}, 1, 0
    for found, _ in _literals(text):
        if found["comment"]:
            line, at = line + text.count("\n", at, found.start()), found.start()
            result[line] = found["comment"]
    return result


def _blank(text: str) -> str:
    return re.sub(r"[^\n]", " ", text)


def _plain(literal: str) -> str:
    """Returns a blank string literal that takes up the same lines as `literal`."""
    if "\n" not in literal:
        return f'"{_blank(literal[2:])}"'
    head, _, last = _blank(literal).rpartition("\n")
    return f'"""{head[3:]}\n{last[3:]}"""'


def _without_formatting(text: str) -> tuple[str, str]:
    """Returns the text with plain strings for f- and t-strings, and a copy with only its code.

    In that copy, every string and comment is replaced by spaces.
    """
    plain, code, at = [], [], 0
    for found, end in _literals(text):
        literal = text[found.start() : end]
        if found["quote"] and _is_formatted(found) and literal.endswith(found["quote"]):
            literal = _plain(literal)
        plain += [text[at : found.start()], literal]
        code += [text[at : found.start()], _blank(literal)]
        at = end
    return "".join([*plain, text[at:]]), "".join([*code, text[at:]])


def is_complete(text: str) -> bool:
    """True if a new statement may begin on the line after `text`."""
    code = _without_formatting(f"{text}\n.")[1]  # the dot vanishes in an open string
    depth = sum(1 if bracket in "([{" else -1 for bracket in _BRACKETS.findall(code))
    return depth <= 0 and code.endswith(".") and not code.endswith("\\\n.")


def _closing(code: str, at: int) -> int:
    """Returns the offset after the bracket that closes the one at `at`, or `at` if none does."""
    depth = 0
    for found in _BRACKETS.finditer(code, at):
        depth += 1 if found[0] in "([{" else -1
        if depth == 0:
            return found.end()
    return at


def _overwrite(characters: list[str], at: int, text: str) -> None:
    characters[at : at + len(text)] = text


def lower(text: str) -> str:
    """Rewrites the syntax of Python 3.11 to 3.15 so that 3.10 parses it."""
    plain, code = _without_formatting(text)
    result = list(plain)
    for found in _GENERIC.finditer(code):
        parameters = code[found.end() : _closing(code, found.end())]
        blanks = [" " if character != "\n" else "\\\n" for character in parameters]
        result[found.end() : found.end() + len(blanks)] = blanks
        code = code[: found.end()] + _blank(parameters) + code[found.end() + len(blanks) :]
    for found in _ALIAS.finditer(code):
        _overwrite(result, found.start(1), "_" * len(found[1]))
    for found in _LAZY.finditer(code):
        _overwrite(result, found.start(1), found[2].ljust(len(found[1])))
    for found in _EXCEPT.finditer(code):
        kinds = found[1].replace("*", " ", 1) if found[1].lstrip().startswith("*") else found[1]
        _overwrite(result, found.start(1), kinds if "(" in kinds else kinds.replace(",", "|"))
    for at in _unpackings(code):
        result[at] = " "
    return "".join(result)


def _unpackings(code: str) -> Iterator[int]:
    """Yields the offsets of the stars in `x[*Ts]` and `*args: *Ts`."""
    opened = [""]
    for found in _STARS_AND_BRACKETS.finditer(code):
        if found[0] in ")]}":
            opened = opened[:-1] or [""]
        elif found[0] != "*":
            opened.append(found[0])
        elif before := code[max(0, found.start() - 200) : found.start()].rstrip()[-1:]:
            if before + opened[-1] in (":(", "[[", ",["):
                yield found.start()
