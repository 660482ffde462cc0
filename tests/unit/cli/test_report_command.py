"""`adjourn report`, on logs that are made up or stored."""

import contextlib
import html.parser
import json
import os
import random
import sqlite3
import sys
import tracemalloc
from datetime import datetime, timedelta, timezone

import pytest
from harness import TESTS

from adjourn._cli import main
from adjourn._report import reading

SAMPLE = TESTS / "formats" / "events-1.jsonl"
ZERO = datetime(2026, 1, 1, tzinfo=timezone.utc)


def event(second, name, launcher="a:1", **fields):
    time = (ZERO + timedelta(seconds=second)).isoformat()
    return {"time": time, "event": name, "launcher": launcher, "format": 1, **fields}


def failure(second, kind="exception", message="ValueError", host="a", rank=1, **fields):
    cause = {"kind": kind, "ranks": [rank], "message": message, "detail": message}
    return event(second, "failure", text=message, cause=cause, hosts=[host], **fields)


@pytest.fixture
def report(tmp_path, capsys):
    def run(content, *flags, status=0):
        if isinstance(content, list):
            content = "".join(f"{json.dumps(each)}\n" for each in content).encode()
        (tmp_path / "log").write_bytes(content)
        assert main(["report", str(tmp_path / "log"), *flags]) == status
        out, err = capsys.readouterr()
        return err if status else json.loads(out) if "--json" in flags else out

    return run


def test_the_page_replaces_only_an_earlier_page(report, tmp_path):
    page, mine = tmp_path / "page.html", "<!doctype html><title>My results</title>"
    for _ in range(2):
        report(SAMPLE.read_bytes(), f"--html={page}")
    page.write_text(mine)
    assert "a file of another kind" in report(SAMPLE.read_bytes(), f"--html={page}", status=2)
    assert page.read_text() == mine


def test_where_the_time_went(report):
    log = [
        event(0, "start"),
        event(10, "first_step"),
        failure(110, idle=2),
        event(115, "first_step"),
        event(260, "hang", idle=60),
        event(300, "progress"),
        failure(430, "stall", idle=30),
        event(435, "end", outcome="failed", exit_code=1),
        event(9000, "start"),
        event(9020, "first_step"),
        event(9100, "progress"),
    ]
    told = report(log, "--json")
    assert told["seconds"] == {"starting": 30, "training": 365, "hanging": 130, "recovering": 10}
    assert (told["runs"], told["outcome"], told["repeated_hosts"]) == (2, None, {"a": 2})


def test_repeated_steps_are_added_up_and_a_run_without_an_end_is_marked(report):
    log = [
        event(0, "start"),
        event(5, "restore", text="resuming at step 7", repeated=3),
        event(100, "start"),
        event(105, "restore", text="resuming at step 9", repeated=4),
        event(110, "end", outcome="ok", exit_code=0),
    ]
    told = report(log, "--json")
    assert (told["repeated_steps"], told["runs_without_end"]) == (7, [1])
    assert "7 steps repeated" in report(log) and "Run(s) 1 of 2 had no end" in report(log)


def made_up(chance, launchers):
    """One job, as each of its launchers tells it. All but the last may die at the last failure."""
    log, failures = [], chance.randint(1, 30)
    for number in range(launchers):
        own = [event(0, "start")]
        for attempt in range(failures):
            kind = ["exception", "stall", "lost"][attempt % 3]
            begun = 100 * attempt + 1
            own += [
                event(begun, "attempt", attempt=attempt),
                event(begun + 5, "first_step", attempt=attempt),
                failure(
                    begun + 90,
                    kind,
                    "E" + "x" * attempt,
                    f"h{attempt % 5}",
                    attempt=attempt,
                    idle=20,
                ),
            ]
        own.append(event(100 * failures, "end", outcome="failed", exit_code=1))
        late = timedelta(seconds=chance.random() / 2)
        for each in own[: -2 if number < launchers - 1 and chance.random() < 0.5 else None]:
            time = (datetime.fromisoformat(each["time"]) + late).isoformat()
            log.append({**each, "time": time, "launcher": f"node{number}:1"})
    return sorted(log, key=lambda each: each["time"]), failures


def test_any_number_of_launchers_tell_one_story_on_one_screen(report):
    for seed in range(40):
        chance = random.Random(seed)
        log, failures = made_up(chance, chance.randint(1, 4))
        told = report(log, "--json")
        assert (told["runs"], told["attempts"], told["outcome"]) == (1, failures, "failed"), seed
        assert len(told["failures"]) == failures, seed
        assert sum(told["seconds"].values()) == pytest.approx(100 * failures, abs=1), seed
        assert len(report(log).splitlines()) <= 24, seed


def test_of_two_jobs_at_once_the_later_is_shown(report):
    log = [
        event(0, "start"),
        event(1, "start", "b:1", run_id="b"),
        failure(2),
        event(3, "end", "b:1"),
    ]
    told = report(log, "--json")
    assert told["failures"] == [] and any("other jobs" in note for note in told["notes"])


def test_a_log_that_is_cut_anywhere(report):
    data = SAMPLE.read_bytes()
    for size in random.Random(0).sample(range(data.index(b"\n"), len(data) - 2), 40):
        assert "has not ended" in report(data[:size])


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\n\n").strip().encode(),
        lambda text: text.encode() + bytes(100),
    ],
)
@pytest.mark.parametrize("name", ["events-1.jsonl", "report-1.json"])
def test_a_file_as_people_save_it(report, saved, name):
    text = (TESTS / "formats" / name).read_text()
    assert report(saved(text)) == report(text.encode())


@pytest.mark.parametrize("name", ["events-1.jsonl", "report-1.json"])
def test_a_pipe_that_is_read_in_small_pieces(report, monkeypatch, capsys, name):
    text = (TESTS / "formats" / name).read_text().replace("SIGKILL", "\U0001f525" * 40)
    expected = report(text.encode())
    monkeypatch.setattr(reading, "_CHUNK_BYTES", 101)
    reader, writer = os.pipe()
    with open(writer, "wb") as pipe:
        pipe.write(text.encode("utf-16"))
    with open(reader):
        assert main(["report", f"/dev/fd/{reader}"]) == 0
    assert capsys.readouterr().out == expected


def test_memory_does_not_grow_with_the_log(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "_CHUNK_BYTES", 1 << 12)
    monkeypatch.setattr(reading, "_LONGEST_LINE", 1 << 13)
    log, page, out = (tmp_path / name for name in ("log", "page", "out"))

    def peak(runs):
        with open(log, "w") as file:
            for n in range(runs):
                name, at = f"h{n}:1", 10 * n
                own = [
                    event(at, "start", name),
                    event(at + 1, "restore", name, text="resuming " * 100),
                    failure(at + 2, message="E " * (400 + n % 9), host=f"h{n // 2}", launcher=name),
                ]
                file.writelines(f"{json.dumps(each)}\n" for each in own)
            file.write("x" * 1000 * runs + "\0" * 1000 * runs)
        with open(out, "w") as file, contextlib.redirect_stdout(file):
            tracemalloc.start()
            try:
                assert main(["report", str(log), "--json", f"--html={page}"]) == 0
                assert main(["report", str(log)]) == 0
                return tracemalloc.get_traced_memory()[1]
            finally:
                tracemalloc.stop()

    assert peak(20) + 300_000 > peak(500), "of 2.7 MB"
    told = json.loads(out.read_text().partition("\n")[0])
    assert len(told["failures"]) == page.read_text().count("<details>") == 500
    assert "29, 30 and 469 more of 500 had no end" in told["notes"][0]


def test_a_large_file_that_is_no_log_is_not_read_to_its_end(report, monkeypatch):
    monkeypatch.setattr(reading, "_FIRST_EVENT_WITHIN", 100)
    assert "neither" in report(b"1,2\n" * 100 + SAMPLE.read_bytes(), status=2)
    assert "100 line(s)" in report(SAMPLE.read_bytes() + b"1,2\n" * 100)
    assert report(bytes(1000) + SAMPLE.read_bytes()) == report(SAMPLE.read_bytes())


def test_no_room_for_the_database_or_no_sqlite(report, monkeypatch):
    (small := sqlite3.connect("")).execute("PRAGMA max_page_count = 3")
    monkeypatch.setattr(sqlite3, "connect", lambda _: small)
    assert "is full). Set TMPDIR" in report(SAMPLE.read_bytes(), status=2)
    monkeypatch.setitem(sys.modules, "sqlite3", None)
    assert "built without the sqlite3 module" in report(SAMPLE.read_bytes(), status=2)


def test_a_report_without_times(report):
    text = report((TESTS / "formats" / "report-1.json").read_bytes())
    assert "attempt 0" in text and "The log of --events does" in text


@pytest.mark.parametrize(
    ("content", "text"),
    [
        (b"", "is empty"),
        (b"\x89PNG\xff\n[1]\n{}", "neither an event log nor a report"),
        ([{"time": "yesterday", "event": "start"}], "neither an event log nor a report"),
        ([event(0, "start"), {**event(1, "start"), "format": 2}], "format 2, which is newer"),
        ([{"format": 2}], "format 2, which is newer"),
    ],
)
def test_what_cannot_be_read_gets_one_line(report, content, text):
    (line,) = report(content, status=2).splitlines()
    assert text in line


def test_the_page_never_replaces_the_log(report, tmp_path):
    assert "being read" in report(SAMPLE.read_bytes(), f"--html={tmp_path / 'log'}", status=2)
    assert (tmp_path / "log").read_bytes() == SAMPLE.read_bytes()


def test_text_from_a_rank_stays_text(report, tmp_path):
    rude = '</title></pre><script src="//x">\x1b[2J\u202e\udcff"\nfake line'
    log = [
        event(0, "start", command=[rude]),
        event(1, "straggler", text=rude),
        event(2, "restore", text=rude),
        failure(3, message=rude, host=rude),
        failure(4, message=rude, host=rude),
    ]
    text = report(log, f"--html={tmp_path / 'page'}")
    assert text.isascii() and "\x1b" not in text and "\nfake line" not in text
    assert report(log, "--json")["failures"][0]["cause"]["message"] == rude
    tags, parser = set(), html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.update([tag, *dict(attributes)])
    parser.feed((tmp_path / "page").read_text())
    assert "svg" in tags and not tags & {"script", "src", "href"}
