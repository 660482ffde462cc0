"""Typed messages over a socket."""

import dataclasses
import json
import os
import socket
import types
import typing

import pytest

from adjourn._control import messages
from adjourn._control.channel import Channel
from adjourn._model import codec, log_entries
from adjourn._model.codec import Message

KINDS = {
    kind
    for module in (messages, log_entries)
    for kind in vars(module).values()
    if isinstance(kind, type) and issubclass(kind, Message) and kind is not Message
}


def example(kind):
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        return example(arguments[0])
    if origin is tuple:
        return (example(arguments[0]),)
    if origin is dict:
        return {"key": example(arguments[1])}
    if dataclasses.is_dataclass(kind):
        return kind(*(example(field.type) for field in dataclasses.fields(kind)))
    return {int: 7, float: 0.5, bool: True, str: "caf\xe9\n\udcff"}[kind]


@pytest.fixture
def sockets():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        yield ours, theirs


@pytest.mark.parametrize("kind", sorted(KINDS, key=lambda kind: kind.__name__))
def test_every_message_arrives_as_it_was_sent(sockets, kind):
    sender, reader = (Channel(each, kind) for each in sockets)
    sender.send(example(kind))
    assert reader.read() == [example(kind)]


def test_a_line_that_is_not_expected_is_dropped_and_the_next_arrives(sockets):
    strays = [b"", b"\xff", b"[]", b"7", b"{}", b'{"type": []}', b'{"type": "Signal", "number": 2}']
    strays += [b'{"type": "End"}', b'{"type": "End", "cause": 1}', b'{"type": "ClosedCleanly"}']
    sockets[0].sendall(b"\n".join([*strays, b'{"type": "Welcome"}\n']))
    assert Channel(sockets[1], messages.ToRank).read() == [messages.Welcome()]


def test_the_kernel_names_the_peer(sockets):
    assert Channel(sockets[0], messages.ToRank).peer_pid() == os.getpid()


def test_status_is_spoken_as_by_released_launchers():
    assert json.loads(codec.encode_message(messages.StatusRequest())) == {"type": "status"}
    line = b'{"type": "status", "restarts": 1, "size": 2, "ranks": ["{}"]}'
    assert codec.decode_message(messages.StatusReply, line) == messages.StatusReply(1, 2, ("{}",))
