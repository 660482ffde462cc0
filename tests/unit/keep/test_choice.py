"""The decisions of `keep()` that need no process."""

import random

import pytest

from adjourn._keep import catalog
from adjourn._keep.catalog import (
    BACKWARD,
    COMMIT,
    FOLDER,
    LATER,
    PINNED,
    SHARD,
    TURN,
    VOID,
    WEIGHTS,
    Header,
    Located,
    Version,
)
from adjourn._keep.restore import split_changes


@pytest.mark.parametrize("seed", range(200))
def test_exactly_the_whole_states_are_candidates_and_the_newest_is_first(seed):
    draw = random.Random(seed)
    kinds, size = (*catalog.COPIES, *catalog.NOTES), draw.randint(1, 3)
    held = {
        Header(kind, 0 if kind == WEIGHTS else draw.randrange(size), size, draw.randint(1, 2), draw.randint(1, 3))
        for kind in draw.choices(kinds, k=draw.randrange(30))
    }  # fmt: skip

    def is_whole(label):
        parts = {(each.kind, each.rank) for each in held if each.label == label}
        has_copy = (WEIGHTS, 0) in parts or all((SHARD, rank) in parts for rank in range(size))
        return has_copy and any(
            (kind, rank) in parts for kind in (COMMIT, PINNED, TURN, LATER) for rank in range(size)
        )

    found = catalog.candidates(Located(each, draw.choice([0, 1])) for each in held)
    expected = sorted(filter(is_whole, {each.label for each in held}), reverse=True)
    assert [each.label for each in found] == expected
    assert set(catalog.unpack(b"".join(each.pack() for each in held) + bytes(99))) == held


@pytest.mark.parametrize("seed", range(100))
def test_a_mirror_is_elsewhere_and_even_nodes_share_the_load(seed):
    draw = random.Random(seed)
    sizes = [draw.randint(1, 4) for _ in range(draw.randint(2, 5))]
    nodes = [node for node, size in enumerate(sizes) for _ in range(size)]
    # One host with several launchers, or several hosts on which each rank has its own memory.
    hosts, leaders = (["h"] * len(nodes), nodes) if seed % 2 else (nodes, range(len(nodes)))
    mirrors = catalog.mirrors(list(map(str, hosts)), list(leaders))
    assert all(nodes[rank] != nodes[mirror] for rank, mirror in enumerate(mirrors))
    assert len(set(sizes)) > 1 or len(set(mirrors)) == len(nodes)
    assert catalog.mirrors(["h"] * 3, [0] * 3) is None


@pytest.mark.parametrize("seed", range(200))
def test_the_place_is_the_last_that_the_copy_fits_and_all_ranks_have_reached(seed):
    draw = random.Random(seed)
    reached, (since, until) = (
        [draw.randint(0, 3) for _ in range(2)],
        sorted(draw.choices(range(4), k=2)),
    )
    notes = [{0: COMMIT, last: LATER} | {min(last, 1): TURN} | {0: COMMIT} for last in reached]
    held = [Header(k, rank, 2, 1, 1, turn=t) for rank in (0, 1) for t, k in notes[rank].items()]
    held.append(Header(WEIGHTS, 0, 2, 1, 1, turn=until, since=since))
    found = catalog.candidates(Located(each, 0) for each in held)
    fitting = set(range(since, until + 1))
    common, any_rank = (
        fitting & turns for turns in ({*notes[0]} & {*notes[1]}, {*notes[0], *notes[1]})
    )
    assert [each.turn for each in found] == sorted(common or any_rank)[-1:]


def test_a_rank_that_stopped_takes_from_a_peer_only_what_all_ranks_share():
    total, norm, count, new = (("main:", name) for name in ("total", "norm", "count", "new"))
    own, before = {total: 1.0, norm: 5.0, count: 0}, {total: 2.0, norm: 5.0, count: 0}
    after = {total: 3.0, norm: 6.0, count: 4, new: 7}
    assert split_changes(own, before, after, []) == {"shared": {norm: 6.0}, "doubtful": {new: 7}}
    third = after | {total: 9.0, count: 2}
    assert split_changes(own, before, after, [third])["shared"] == {norm: 6.0, new: 7}


def test_the_copy_of_a_rank_that_failed_comes_last():
    sound, suspect = Header(WEIGHTS, 0, 4, 1, 1), Header(WEIGHTS, 0, 4, 1, 1, is_suspect=True)
    found = [Located(suspect, 0), Located(sound, FOLDER), Located(sound, 2), Located(sound, 1)]
    assert [each.leader for each in catalog.by_preference(found, 1, 1)] == [1, 2, FOLDER, 0]


def test_a_snapshot_that_lacks_a_note_is_no_state_if_it_is_void_or_in_the_folder():
    copy, first, second = (
        Header(k, r, 2, 1, 5) for k, r in [(WEIGHTS, 0), (PINNED, 0), (PINNED, 1)]
    )

    def count(place, *entries):
        return len(catalog.candidates(Located(each, place) for each in entries))

    void = copy._replace(kind=VOID)
    assert count(0, copy, first) == count(0, copy, first, second, void) == 1
    assert (
        count(FOLDER, copy, first, second) == count(FOLDER, copy, first._replace(kind=COMMIT)) == 1
    )
    assert count(0, copy, first, void) == count(FOLDER, copy, first) == 0


def test_an_older_state_with_every_ranks_notes_comes_before_one_without():
    def state(step, *notes, turn=0):
        held = [Header(kind, rank, 2, 1, step, turn=turn) for kind, rank in notes]
        return [*held, Header(WEIGHTS, 0, 2, 1, step, turn=turn, since=turn)]

    held = state(4, (TURN, 0), turn=1) + state(3, (COMMIT, 0)) + state(1, (PINNED, 0), (PINNED, 1))
    held += state(2, (COMMIT, 0), (BACKWARD, 0), (BACKWARD, 1))
    found = catalog.candidates(Located(each, 0) for each in held)
    assert [each.label.step for each in catalog.exact_first(found, 2)] == [2, 1, 3]
    assert catalog.exact_first(found, 3) == found  # another world size uses nobody's own notes


@pytest.mark.parametrize("seed", range(200))
def test_no_write_ever_takes_the_last_whole_copy_or_a_protected_one(seed):
    draw, slots, void = random.Random(seed), [None] * 3, []
    protects = draw.choice(["", "is_aside", "is_held"])
    for step in range(1, 30):
        label = Version(1, step)
        whole = [each for each in slots if each and not each.is_aside and each.label not in void]
        index = catalog.slot_to_overwrite(slots, label, void)
        assert not (whole and slots[index] == max(whole, key=lambda each: each.label))
        assert not (slots[index] and (slots[index].is_aside or slots[index].is_held))
        is_protected = protects and step == 7
        slots[index] = Header(WEIGHTS, 0, 1, *label)._replace(
            **{protects: True} if is_protected else {}
        )
        void += [label] if draw.random() < 0.4 else []
    assert protects or slots[2] is None
