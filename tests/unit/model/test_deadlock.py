"""The diagnosis, against simulated programs and against recorder entries as NCCL writes them."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from adjourn._model import blame, codec, rank_sets, render
from adjourn._model.cause import Cause
from adjourn._model.deadlock import diagnose, diagnose_gloo_abort
from adjourn._model.log_entries import StatusProbe
from adjourn._model.rank_status import FINISHED, RUNNING, WAITING, GroupInfo, Op, RankStatus
from adjourn._torch import flight_recorder


class Simulation:
    """Ranks that run steps in a random order: ("issue", group, name, size) or ("wait", index).

    A collective completes on each rank at a moment of its own, and only once the members that it
    depends on have issued the same. A broadcast depends on its root alone.
    """

    def __init__(self, rng, groups, programs):
        self.rng, self.groups, self.programs = rng, groups, programs
        self.position = [0] * len(programs)
        self.issued = [[] for _ in programs]  # (group, number, name, size)
        self.done = [set() for _ in programs]

    def moves(self):
        for rank, program in enumerate(self.programs):
            if self.position[rank] < len(program) and self.blocked_on(rank) is None:
                yield rank, None
            for index, op in enumerate(self.issued[rank]):
                needed = self.groups[op[0]][:1] if op[2] == "broadcast" else self.groups[op[0]]
                if index not in self.done[rank] and all(op in self.issued[m] for m in needed):
                    yield rank, index

    def blocked_on(self, rank):
        step = self.programs[rank][self.position[rank]]
        return step[1] if step[0] == "wait" and step[1] not in self.done[rank] else None

    def step(self):
        moves = list(self.moves())
        if moves:
            rank, index = self.rng.choice(moves)
            if index is not None:
                self.done[rank].add(index)
                return True
            kind, group, *rest = self.programs[rank][self.position[rank]]
            if kind == "issue":
                number = 1 + sum(op[0] == group for op in self.issued[rank])
                self.issued[rank].append((group, number, *rest))
            self.position[rank] += 1
        return bool(moves)

    def finished(self, rank):
        return self.position[rank] == len(self.programs[rank])

    def snapshot(self, rank, buffer=10**6, vague=False):
        """Through the real reader, from a ring of `buffer` entries. `vague`: as in `work.wait()`."""
        entries = [
            entry(
                group,
                number,
                f"gloo:{name}",
                size,
                record_id=index,
                retired=index in self.done[rank],
            )
            for index, (group, number, name, size) in enumerate(self.issued[rank])
        ]
        reading = flight_recorder.interpret({"entries": entries[-buffer:]}, frozenset(), False)
        counts = Counter(op[0] for op in self.issued[rank])
        groups = {
            name: GroupInfo(
                rank_sets.pack(members),
                flight_recorder.issued(reading, name, counts[name] + vague * 3),
            )
            for name, members in self.groups.items()
            if rank in members
        }
        snapshot = RankStatus(rank, groups=groups, known_from=0, known_until=len(self.groups))
        if self.finished(rank):
            return replace(snapshot, state=FINISHED)
        if (awaited := self.blocked_on(rank)) is None:
            return snapshot
        ops = tuple(
            flight_recorder.as_op(e, vague or e["record_id"] == awaited) for e in reading.pending
        )
        in_sight = any(e["record_id"] == awaited for e in reading.pending)
        return replace(
            snapshot, state=WAITING, ops=ops, is_blocked=in_sight, location=f"a.py:{awaited}"
        )


def entry(group, number, name, size, **fields):
    return {
        "record_id": number,
        "pg_id": int(group),
        "process_group": (group, ""),
        "collective_seq_id": number,
        "p2p_seq_id": 0,
        "is_p2p": False,
        "profiling_name": name,
        "input_sizes": [[size]],
        "input_dtypes": ["Float"],
        "state": "scheduled",
        "retired": False,
        **fields,
    }


def correct_programs(rng, names):
    """One global order of collectives, which ranks may issue early and wait for late."""
    size = rng.randint(2, 6)
    groups = {"0": list(range(size))}
    for name in range(1, rng.randint(2, 5)):
        groups[str(name)] = sorted(rng.sample(range(size), rng.randint(2, size)))
    order = [(rng.choice(list(groups)), rng.choice(names), rng.randint(1, 3)) for _ in range(12)]
    return groups, [[op for op in order if rank in groups[op[0]]] for rank in range(size)]


def with_waits(rng, ops, asynchronous):
    steps, ops = [], list(ops)
    while ops:
        batch = [ops.pop(0) for _ in range(min(len(ops), rng.randint(1, 4) if asynchronous else 1))]
        queues = {op[0]: [other for other in batch if other[0] == op[0]] for op in batch}
        first = sum(step[0] == "issue" for step in steps)
        steps += [("issue", *queues[op[0]].pop(0)) for op in rng.sample(batch, len(batch))]
        steps += [("wait", first + index) for index in rng.sample(range(len(batch)), len(batch))]
    return steps


@pytest.mark.ci_runs(2)
@pytest.mark.parametrize("seed", range(10))
def test_a_correct_program_is_never_called_a_deadlock(seed):
    rng = random.Random(seed)
    for _ in range(30):
        groups, ops = correct_programs(rng, ["all_reduce", "barrier", "broadcast"])
        simulation = Simulation(rng, groups, [with_waits(rng, each, True) for each in ops])
        history = {rank: [] for rank in range(len(ops))}
        while simulation.step():
            for rank, past in history.items():
                past.append(simulation.snapshot(rank, rng.choice([1, 3, 99]), rng.random() < 0.3))
        assert all(map(simulation.finished, history))
        for _ in range(100):
            moment, spread = rng.randrange(len(history[0])), rng.choice([0, 3, 1000])
            snapshots = {
                rank: rng.choice(past[max(moment - spread, 0) : moment + spread + 1])
                for rank, past in history.items()
                if rng.random() < 0.95
            }
            assert diagnose(snapshots) is None, snapshots


@pytest.mark.parametrize("seed", range(10))
def test_a_program_is_condemned_exactly_when_it_is_stuck(seed):
    rng, stuck = random.Random(seed), 0
    for _ in range(100):
        groups, ops = correct_programs(rng, ["all_reduce", "all_gather"])
        victim = rng.choice([each for each in ops if each])
        index, other = rng.randrange(len(victim)), rng.randrange(len(victim))
        mistake = rng.choice(["skip", "swap", "resize", "stop"])
        if mistake == "swap":
            victim[index], victim[other] = victim[other], victim[index]
        elif mistake == "resize":
            victim[index] = (*victim[index][:2], 9)
        else:
            del victim[index : index + 1 if mistake == "skip" else None]
        simulation = Simulation(rng, groups, [with_waits(rng, each, False) for each in ops])
        while simulation.step():
            pass
        is_stuck = not all(map(simulation.finished, range(len(ops))))
        proof = diagnose({rank: simulation.snapshot(rank) for rank in range(len(ops))})
        assert (proof is not None) == is_stuck
        stuck += is_stuck
    assert stuck > 50


def on_gpu(rank, *entries, queued=None, state=WAITING):
    """The host has run ahead to `loss.item()`, whatever the device is stuck in."""
    ops = flight_recorder.device_ops(
        flight_recorder.interpret({"entries": list(entries)}, frozenset(), True)
    )
    last = Counter({e["process_group"][0]: e["collective_seq_id"] for e in entries})
    groups = {name: GroupInfo("0-2", queued=queued or last[name]) for name in "01"}
    return RankStatus(
        rank, state, location="train.py:99", ops=tuple(ops), groups=groups, known_until=2
    )


def nccl(number, name, group="0", size=4, **fields):
    return entry(group, number, f"nccl:{name}", size, **fields)


def test_the_oldest_unfinished_entry_on_a_device_decides():
    done = nccl(4, "barrier", state="completed", retired=True)
    ahead = [
        done,
        nccl(5, "all_reduce", state="started"),
        nccl(6, "all_reduce"),
        nccl(7, "broadcast"),
    ]
    odd = [done, nccl(5, "broadcast"), nccl(6, "all_reduce"), nccl(1, "all_reduce", group="1")]
    cause = diagnose({0: on_gpu(0, *ahead), 1: on_gpu(1, *odd), 2: on_gpu(2, *ahead)}).cause
    assert (cause.kind, cause.ranks) == ("mismatch", (1,))
    gone = on_gpu(1, done, state=FINISHED)
    cause = diagnose({0: on_gpu(0, *ahead), 1: gone}).cause
    assert (cause.kind, cause.ranks) == ("left", (1,))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ([nccl(5, "all_reduce"), nccl(6, "broadcast")], [nccl(6, "broadcast")]),  # only behind
        ([nccl(1, "all_reduce")], [nccl(1, "all_reduce", group="1")]),  # the hosts may issue more
        ([nccl(5, "all_gather")], [nccl(5, "_all_gather_base")]),
        (
            [nccl(5, "all_gather", size=1, output_sizes=[[1], [2]])],
            [nccl(5, "all_gather", size=2, output_sizes=[[1], [2]])],
        ),
        ([nccl(5, "all_to_all", size=1)], [nccl(5, "all_to_all", size=2)]),
        ([nccl(5, "broadcast"), nccl(5, "broadcast", size=1)], [nccl(5, "coalesced")]),
        ([nccl(5, "all_reduce", p2p_seq_id=2)], [nccl(5, "broadcast", p2p_seq_id=1)]),
        ([nccl(5, "send 0->1", is_p2p=True)], [nccl(5, "recv 1<-0", is_p2p=True)]),
    ],
)
def test_what_a_device_may_yet_finish_is_no_proof(first, second):
    assert diagnose({0: on_gpu(0, *first), 1: on_gpu(1, *second)}) is None


def test_a_clash_on_a_device_is_no_proof_until_every_member_has_arrived():
    clash = {0: on_gpu(0, nccl(5, "all_reduce")), 1: on_gpu(1, nccl(5, "broadcast"))}
    assert diagnose({**clash, 2: on_gpu(2, queued=4, state=RUNNING)}) is None
    assert diagnose({**clash, 2: on_gpu(2, nccl(5, "all_reduce"))}).cause.ranks == (1,)
    unnumbered = replace(clash[1], ops=tuple(op.unnumbered() for op in clash[1].ops))
    assert diagnose({0: clash[0], 1: unnumbered}) is None


@pytest.mark.parametrize(
    ("state", "issued", "ops"),
    [
        (RUNNING, 1, ()),
        (RUNNING, 2, ()),  # gloo has counted its call, and the recorder has no entry yet
        (WAITING, 0, (Op("0", 0, "new_group"),)),
        (WAITING, 1, (Op("0", 1, "barrier"),)),
    ],
)
def test_the_blame_for_an_abort_stays_open_while_a_member_may_still_make_the_call(
    state, issued, ops
):
    def calling(rank, size):
        op = Op("0", 2, "all_reduce", f"float[{size}]")
        return RankStatus(rank, WAITING, ops=(op,), groups={"0": GroupInfo("0-2", issued=2)})

    def with_last(snapshot):
        proof = diagnose_gloo_abort({0: calling(0, 400), 1: calling(1, 800), 2: snapshot}, 0)
        return proof.cause.ranks, proof.complete

    late = RankStatus(2, state, ops=ops, groups={"0": GroupInfo("0-2", issued=issued)})
    assert with_last(late) == ((0, 1), False)
    assert with_last(calling(2, 400)) == ((1,), True)
    assert with_last(replace(late, state=FINISHED, ops=())) == ((0, 1), True)


def test_the_parts_of_a_finished_coalesced_call_hide_nothing():
    batches = []
    for number in range(1, 20):
        end = nccl(number, "ALLGATHER_coalesced", state="completed", retired=True, input_sizes=[])
        batches += [nccl(number, "_broadcast_oop"), nccl(number, "_broadcast_oop"), end]
    assert on_gpu(0, *batches).ops == ()
    last = {0: nccl(20, "all_reduce"), 1: nccl(20, "broadcast")}
    assert diagnose({rank: on_gpu(rank, *batches, op) for rank, op in last.items()})


def waiting(rank, name, size, error=None):
    groups = {"0": GroupInfo(f"0-{size - 1}", 1)}
    ops = (Op("0", 1, name),)
    return RankStatus(
        rank, WAITING, call=name, location=f"a.py:{rank % 50}", ops=ops, groups=groups, error=error
    )


def test_an_exception_in_flight_outranks_the_mismatch_unless_all_share_it():
    error = Cause("exception", (1,), "ValueError", "a.py:3")
    assert diagnose(
        {0: waiting(0, "all_reduce", 2), 1: waiting(1, "barrier", 2, error)}
    ).cause.ranks == (1,)
    both = {0: waiting(0, "all_reduce", 2, error), 1: waiting(1, "barrier", 2, error)}
    assert diagnose(both).cause.kind == "mismatch"


def test_the_account_of_thousands_of_ranks_fits_on_a_screen():
    snapshots = {
        rank: waiting(rank, "barrier" if rank == 77 else "all_reduce", 4096) for rank in range(4096)
    }
    cause = diagnose(snapshots).cause
    lines = render.failure(cause).splitlines()
    assert cause.ranks == (77,) and len(lines) <= 24 and "rank 77: barrier" in cause.detail


def test_a_wait_blames_whoever_is_waited_for():
    late = RankStatus(2, RUNNING, groups={"0": GroupInfo("0-2", 0)}, stack=("a.py:9 in load",))
    snapshots = {
        0: waiting(0, "barrier", 3),
        1: waiting(1, "barrier", 3),
        2: late,
        3: RankStatus(3),
    }
    cause = blame.long_wait(snapshots, 4, 61)
    assert cause.ranks == (2,) and "a.py:9 in load" in cause.detail


@pytest.mark.parametrize("seed", range(5))
def test_records_survive_json_and_garbage_does_not(seed):
    rng = random.Random(seed)
    members = rng.sample(range(200), 50)
    assert rank_sets.unpack(rank_sets.pack(members)) == tuple(sorted(members))
    snapshot = waiting(3, "barrier", 8, Cause("exception", (3,), "\x1b\udc80"))
    text = codec.encode(snapshot)
    assert codec.decode(RankStatus, text) == snapshot
    for _ in range(2000):
        at = rng.randrange(len(text))
        mangled = (
            text[:at]
            + rng.choice(["", "-", "[]", "null", '"', "1e999", "9" * 30])
            + text[at + rng.randint(0, 3) :]
        )
        if found := codec.decode(RankStatus, mangled):
            diagnose({found.rank: found, 0: waiting(0, "all_reduce", 8)})
    for garbage in b"\xff", "[" * 100_000, '{"type": 1}', " " * (2 << 20):
        assert codec.decode(StatusProbe, garbage) is None


def test_a_wait_blames_a_rank_that_has_finished_without_doing_its_part():
    gone = RankStatus(2, FINISHED, groups={"0": GroupInfo("0-2", 0)})
    snapshots = {0: waiting(0, "barrier", 3), 1: waiting(1, "barrier", 3), 2: gone}
    assert blame.long_wait(snapshots, 3, 61).ranks == (2,)
