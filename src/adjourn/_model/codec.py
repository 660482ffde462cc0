"""Encodes dataclasses as JSON and decodes them, for every process that uses a socket or a store.

Anyone who can reach a store can write to it. So decoding checks each value against the type of its
field, and returns None instead of raising. A field may be a `str`, `bool`, `int`, finite `float`,
`X | None`, `tuple[X, ...]`, `dict[str, X]` or another such dataclass. Unknown fields are ignored.
"""

import dataclasses
import functools
import json
import math
import types
import typing
from typing import Any, ClassVar, TypeVar

T = TypeVar("T")

MAX_RECORD_BYTES = 1 << 20
_MALFORMED = ValueError, TypeError, LookupError, RecursionError, OverflowError


class Message:
    """A record that travels with the name of its type, so that a reader can expect several."""

    TYPE: ClassVar[str]

    def __init_subclass__(cls) -> None:
        cls.TYPE = vars(cls).get("TYPE", cls.__name__)


def encode(record: Any) -> str:
    """Returns the record as one line of JSON, without the fields that hold their default."""
    return json.dumps(record, default=_changed_fields, separators=(",", ":"))


def decode(kind: type[T], text: str | bytes, limit: int = MAX_RECORD_BYTES) -> T | None:
    """Returns the record in `text`, or None if it is too long, malformed or of another shape."""
    if len(text) > limit:
        return None
    try:
        return typing.cast(T, _build(kind, json.loads(text)))
    except _MALFORMED:
        return None


def encode_message(message: Message) -> str:
    """Encodes as `encode` does, and adds the name of the message's type."""
    return encode({"type": message.TYPE, **_changed_fields(message)})


def decode_message(expected: Any, text: bytes, limit: int = MAX_RECORD_BYTES) -> Message | None:
    """Decodes what `encode_message` wrote, or returns None as `decode` does.

    `expected` is a subclass of `Message`, or a union of them. Any other message is refused.
    """
    if len(text) > limit:
        return None
    try:
        value = json.loads(text)
        return typing.cast(Message, _build(_by_type(expected)[value["type"]], value))
    except _MALFORMED:
        return None


@functools.cache
def _by_type(expected: Any) -> dict[str, type]:
    return {kind.TYPE: kind for kind in typing.get_args(expected) or [expected]}


def _changed_fields(record: Any) -> dict[str, Any]:
    values = ((field, getattr(record, field.name)) for field in dataclasses.fields(record))
    return {field.name: value for field, value in values if value != field.default}


_field_types = functools.cache(typing.get_type_hints)


def _build(kind: Any, value: Any) -> Any:
    """Converts a parsed JSON value to the type `kind`. Raises if it does not fit."""
    if kind is float and type(value) in (int, float) and math.isfinite(value):
        return float(value)
    if kind in (str, bool) and type(value) is kind:
        return value
    if kind is int and type(value) is int and abs(value) < 1 << 63:
        return value
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return None if value is None else _build(arguments[0], value)
    if origin is tuple and type(value) is list:
        return tuple(_build(arguments[0], item) for item in value)
    if origin is dict and type(value) is dict:
        return {key: _build(arguments[1], item) for key, item in value.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and type(value) is dict:
        fields = _field_types(kind)
        return kind(**{key: _build(fields[key], value[key]) for key in value if key in fields})
    raise TypeError(kind)
