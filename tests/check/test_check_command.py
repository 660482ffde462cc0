"""`adjourn check` as a command: input, settings, output and fixes."""

import ast
import json
import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest
from harness import ROOT

from adjourn._check.findings import ADVICE, Unreadable
from adjourn._check.fixes import rewrite
from adjourn._check.inputs import source, validation
from adjourn._cli import main

IMPORT = "import torch.distributed as dist\n"
LEAK = IMPORT + "dist.init_process_group()\ndist.barrier()\n"
TWO = IMPORT + "dist.init_process_group()\nif rank == 0: dist.barrier()\n"
DESTROY = "dist.destroy_process_group()\n"


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, files=()):
        for name, content in dict(files).items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
        status = main(["check", *arguments])
        out, err = capsys.readouterr()
        return status, out.splitlines(), err.splitlines()

    return run


def places(lines):
    return [" ".join(line.split()[:2]) for line in lines]


def notebook(*cells):
    code = [{"cell_type": "code", "source": cell.splitlines(True)} for cell in cells]
    return json.dumps({"cells": [{"cell_type": "markdown", "source": "# Title"}, *code]})


def test_text_and_status(check):
    assert check(files={"a.py": LEAK + DESTROY}) == (0, [], [])
    message = "init_process_group() opens a process group that is never destroyed."
    assert check(files={"a.py": LEAK}) == (
        1,
        [f"a.py:2:1: ADJ001 {message} {ADVICE['ADJ001']}"],
        [],
    )


def test_json_and_github(check):
    _, out, _ = check("--output-format=json", files={"a,b.py": TWO})
    found = [
        (each["path"], each["line"], each["column"], each["code"])
        for each in json.loads("".join(out))
    ]
    assert found == [("a,b.py", 2, 1, "ADJ001"), ("a,b.py", 3, 15, "ADJ005")]
    _, out, _ = check("--output-format=github")
    assert out[1].startswith("::error file=a%2Cb.py,line=3,col=15,title=ADJ005::ADJ005 barrier()")


@pytest.mark.parametrize(
    ("table", "flags", "codes"),
    [
        ("", ["--select", "adj005"], "5"),
        ("", ["--select=ADJ", "--ignore=ADJ005,ADJ002"], "1"),
        ('ignore = ["ADJ001"]', [], "5"),
        ('select = ["ADJ001"]', [], "1"),
        ('ignore = ["ADJ001"]', ["--select=ADJ001"], "1"),
        ('exclude = ["sub/"]', [], ""),
    ],
)
def test_choosing_rules(check, table, flags, codes):
    _, out, _ = check(*flags, files={"sub/a.py": TWO, "pyproject.toml": f"[tool.adjourn]\n{table}"})
    assert "".join(line.split()[1][-1] for line in out) == codes


@pytest.mark.parametrize(
    ("table", "flags", "cause"),
    [
        ("", ["--select=ADJ9"], "unknown rule 'ADJ9'"),
        ("", ["missing.py"], "'missing.py' does not exist"),
        ("", ["--output-format=xml"], "invalid choice"),
        ("selct = []", [], "unknown key 'selct'"),
        ('select = "ADJ001"', [], "not a list of strings"),
        ("select = [", [], "cannot read"),
        ('exclude = ["[a-Z]"]', [], "bad character range a-Z"),
    ],
)
def test_bad_requests(check, table, flags, cause):
    status, out, [line] = check(
        *flags, files={"a.py": "", "pyproject.toml": f"[tool.adjourn]\n{table}"}
    )
    assert (status, out) == (2, []) and cause in line


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        (")  # noqa", 0),
        (")  # why  # NOQA:E501, ADJ001 as it must", 0),
        ("\n)  # noqa: ADJ001", 0),
        (")  # noqa: ADJ002", 1),
        ("'# noqa')", 1),
    ],
)
def test_noqa(check, ending, status):
    assert check(files={"a.py": f"{IMPORT}dist.init_process_group({ending}\n"})[0] == status


EARLY = (
    f"{IMPORT}def main():\n    dist.init_process_group()\n    if rank == 0 and done:\n"
    f"        return{{}}\n    dist.barrier()\n    dist.barrier()\n    {DESTROY}"
)


def test_an_early_exit_names_the_call_that_it_skips(check):
    _, [line], _ = check(files={"a.py": EARLY.format("")})
    assert line.startswith(
        "a.py:5:9: ADJ005 `return` makes some ranks skip line 6, where barrier()"
    )
    assert places(check("--select=ADJ002")[1]) == ["a.py:5:9: ADJ002"]
    assert check(files={"a.py": EARLY.format("  # noqa: ADJ005")}) == (0, [], [])


def test_walking(check):
    ignored = ["out/a.py", "sub/x_gen.py", ".venv/a.py", "env/a.py", "sub/local.py", "a.txt"]
    files = dict.fromkeys([*ignored, "sub/keep_gen.py", "local.py"], LEAK)
    files |= {".gitignore": "out/\n*_gen.py\n", "sub/.gitignore": "!keep_gen.py\n/local.py\n"}
    os.symlink(".", "loop")
    _, out, _ = check(files={**files, ".git/HEAD": "", "env/pyvenv.cfg": ""})
    assert places(out) == ["local.py:2:1: ADJ001", "sub/keep_gen.py:2:1: ADJ001"]
    assert places(check("sub", "sub/keep_gen.py")[1]) == ["sub/keep_gen.py:2:1: ADJ001"]
    assert len(check("out", "sub/local.py")[1]) == 2


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("pattern", ["[a-Z]", "*.[z-a]*", "[[:alpha:]].x", "[", "!", "x\\"])
def test_an_odd_pattern_does_not_spoil_the_others(check, pattern):
    files = {".gitignore": f"{pattern}\nout/\n", "out/a.py": LEAK, "sub/b.py": LEAK}
    for arguments in ([], ["sub"]):
        status, out, err = check(*arguments, files={**files, ".git/HEAD": ""})
        assert (status, places(out), err) == (1, ["sub/b.py:2:1: ADJ001"], [])


NEWER = [
    "type Pair[T] = tuple[T, T]",
    "def first[T: (int, str), *Ts, **P](x: T, *rest: *Ts) -> tuple[T, *Ts]: ...",
    "class Box[\n    T = int,  # it's optional\n](Base): ...",
    'print(f"{row["name"]!r:>{width}} {{ {"#".join(f"{x}" for x in xs)}")',
    'print(f"{\n    x  # it\'s fine\n}" "more")',
    'template = t"é {x}"',
    "try: pass\nexcept* OSError: pass",
    "try: pass\nexcept OSError, ValueError: pass",
    "lazy import json",
    "shape: Array[int, *tuple[int, ...], *(A, B)] = [*x, y * 2]",
]


@pytest.mark.parametrize("text", NEWER)
def test_newer_syntax(check, text):
    _, out, err = check(files={"a.py": f"{text}\n{LEAK}", "b.py": text})
    assert (places(out), err) == ([f"a.py:{text.count(chr(10)) + 3}:1: ADJ001"], [])


def test_columns_count_characters(check):
    _, out, _ = check(files={"a.py": f"{IMPORT}\fé = 'ü\u2028'; dist.init_process_group()"})
    assert places(out) == ["a.py:2:12: ADJ001"]


def test_notebooks(check):
    cells = [
        "%%bash\nls -l (",
        f"!pip install \\\n  torch\n{IMPORT}",
        "%%time\nfiles = !ls\ndist.init_process_group()\ndist?",
    ]
    text = notebook(*cells, "x = (1\n     %size\n     != 3)")
    status, [line], err = check("--fix", files={"a.ipynb": text})
    assert (status, err) == (1, []) and line.startswith("a.ipynb:3:1: ADJ001 in cell 4, ")
    assert Path("a.ipynb").read_text() == text
    assert check(files={"a.ipynb": notebook(*cells, DESTROY)}) == (0, [], [])
    assert check("b.IPYNB", files={"b.IPYNB": notebook(LEAK)})[0] == 1


@pytest.mark.parametrize("above", ["# set up\n", "#@title Set up\n\n  # more\n", "%%capture\n"])
def test_lines_above_a_cell_magic(check, above):
    text = notebook(f"{above}%%shell\napt-get install -y tree", f"{above}%%time\n{LEAK}")
    status, [line], err = check(files={"a.ipynb": text})
    assert (status, err) == (1, []) and "ADJ001 in cell 3, " in line


def test_an_indented_cell(check):
    text = notebook(" !tts --text a \\\n   --out b", f"\n  {IMPORT}  dist.init_process_group()")
    status, [line], err = check(files={"a.ipynb": text})
    assert (status, err) == (1, []) and line.startswith("a.ipynb:3:1: ADJ001 in cell 3, ")


OUTPUTS = {
    "log": lambda: {"text": ["1\n"] * 300_000},
    "plot": lambda: {"data": {"points": [[0.5, {}]] * 60_000}},
    "escapes": lambda: {"text": '"outputs": [\\"]}\\' * 100_000},
}


@pytest.mark.parametrize("kind", OUTPUTS)
def test_outputs_take_little_memory(tmp_path, kind):
    code = 'x = {"outputs": ["\\""]}'
    cell = {"cell_type": "code", "outputs": [OUTPUTS[kind]()], "source": [code]}
    size = (tmp_path / "a.ipynb").write_text(json.dumps({"cells": [cell, cell]}))
    tracemalloc.start()
    try:
        text = source.read(tmp_path / "a.ipynb").text
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert text == f"{code}\n{code}\n" and peak < 4 * size


BAD_FILES = {
    "syntax.py": ("x = 1\ndef broken(:\n", "syntax.py:2:12: error: cannot parse"),
    "null.py": (b"x = 1\0", "cannot parse"),
    "latin.py": (b"x = '\xe9'", "cannot decode"),
    "coding.py": ("# coding: nonsense", "cannot decode"),
    "wide.py": ("x = 1".encode("utf-16"), "Save it as UTF-8"),
    "large.py": ("#" * (4 << 20) + "\n", "limit of 4 MiB"),
    "brackets.py": ("(" * 300 + ")" * 300, "too many nested"),
    "sum.py": ("rank = 1" + "+1" * 200_000, "nested too deeply"),
    "chain.py": ("if rank: pass\n" + "elif x: pass\n" * 250, "nested too deeply"),
    "json.ipynb": ("{", "not a notebook"),
    "cut.ipynb": ('{"cells": [{"outputs": [{"text": "a', "not a notebook"),
    "lines.ipynb": (notebook("\n" * 1_000_001), "over 1,000,000 lines"),
    "shape.ipynb": ('{"cells": [1]}', "not a notebook"),
    "cell.ipynb": (notebook("x = 1", "x = = 1"), "cell.ipynb:1:5: error: cannot parse cell 3"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_gets_one_line_and_the_rest_are_checked(check, name):
    content, cause = BAD_FILES[name]
    status, out, [line] = check(files={name: content, "z.py": LEAK})
    assert (status, places(out)) == (2, ["z.py:2:1: ADJ001"])
    assert line.startswith(name) and cause in line


def test_a_pipe_is_not_opened(check):
    os.mkfifo("a.py")
    status, _, [line] = check()
    assert status == 2 and "not a regular file" in line


def test_long_chains_within_the_limits(check):
    helpers = "".join(f"def f{n}(): f{n + 1}(); f{n + 1}()\n" for n in range(300))
    long = "x" + " + x" * 1500
    text = f"{IMPORT}{helpers}def f300(): dist.barrier()\nif {long}:\n    {DESTROY}    f290()\n"
    status, out, err = check(files={"a.py": text})
    assert (status, places(out), err) == (1, ["a.py:305:5: ADJ006"], [])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("dies", [False, True])
def test_parsing_in_workers(check, monkeypatch, dies):
    monkeypatch.setattr(validation, "_CHARACTERS_PER_WORKER", 1)
    monkeypatch.setattr(os, "cpu_count", lambda: 3)
    if dies:
        monkeypatch.setattr(validation, "_work", lambda *_: os._exit(1))
    _, _, err = check(files={"a.py": "(", "b.py": "(", "c.py": "x = 1"})
    assert places(err) == ["a.py:1:1: error:", "b.py:1:1: error:"]


MAIN = "if __name__ == '__main__':\n    main()\n"
OPENS = f"{IMPORT}def main():\n    dist.init_process_group()\n    train()  # é\n"
FIXES = {
    "top level": (LEAK, DESTROY, ""),
    "main": (OPENS, f"    {DESTROY}", f"\n# the end\n{MAIN}"),
    "before return": (OPENS, f"    {DESTROY}", "    return 0\nsys.exit(main())\n"),
    "after a block": (f"{OPENS}    if x:\n        y()\n        # of y\n", f"    {DESTROY}", MAIN),
    "spawned": (OPENS.replace("main()", "main(rank)"), f"    {DESTROY}", "mp.spawn(main)\n"),
    "direct import": (
        "from torch.distributed import init_process_group\n"
        "def main():\n    init_process_group()\n    train()\n",
        "    from torch.distributed import destroy_process_group\n    destroy_process_group()\n",
        MAIN,
    ),
}
SAVED = {
    "plain": lambda text: text.encode(),
    "bom and crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "latin-1": lambda text: f"# -*- coding: latin-1 -*-\n{text}".encode("latin-1"),
    "tabs": lambda text: text.replace("    ", "\t").encode(),
    "no last newline": lambda text: text.rstrip().encode(),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("shape", FIXES)
def test_fix(check, shape, saved):
    (before, added, after), save = FIXES[shape], SAVED[saved]
    assert check(files={"a.py": save(before + after)})[0] == 1
    for said in (["adjourn: fixed 1 file"], []):
        assert check("--fix") == (0, [], said)
        assert Path("a.py").read_bytes() == save(before + added + after)
    assert os.listdir() == ["a.py"]


UNSAFE = {
    "the caller goes on": {"a.py": f"{OPENS}main()\nevaluate()\n"},
    "nothing here calls it": {"a.py": OPENS},
    "another file imports it": {"a.py": OPENS + MAIN, "b.py": "from a import main"},
    "an early return": {"a.py": f"{OPENS}    if x: return\n    y()\n{MAIN}"},
    "work in the return": {"a.py": f"{OPENS}    return evaluate()\n{MAIN}"},
    "a thread": {"a.py": f"import threading\n{LEAK}"},
    "it only opens": {"a.py": f"{IMPORT}dist.init_process_group()\n"},
    "noqa": {"a.py": TWO.replace("group()", "group()  # noqa")},
}


@pytest.mark.parametrize("reason", UNSAFE)
def test_unsafe_fixes_are_not_made(check, reason):
    assert check("--fix", files=UNSAFE[reason])[0] == 1
    assert Path("a.py").read_text() == UNSAFE[reason]["a.py"]


def test_diff_writes_nothing(check):
    status, out, _ = check("--diff", files={"a.py": LEAK})
    assert (status, out[:2], out[-1]) == (1, ["--- a.py", "+++ a.py"], f"+{DESTROY.strip()}")
    assert Path("a.py").read_text() == LEAK


def test_fix_keeps_links_and_modes(check):
    Path("real").write_text(LEAK)
    os.symlink("real", "a.py")
    os.chmod("real", 0o444)
    status, _, [line] = check("--fix")
    assert status == 2 and "read-only" in line
    os.chmod("real", 0o750)
    assert check("--fix")[0] == 0
    assert os.path.islink("a.py") and os.stat("real").st_mode & 0o777 == 0o750
    assert Path("real").read_text() == LEAK + DESTROY


def test_a_failed_write_leaves_the_file_whole(check, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    status, _, [line] = check("--fix", files={"a.py": LEAK})
    assert status == 2 and "No space left" in line
    assert os.listdir() == ["a.py"] and Path("a.py").read_text() == LEAK


def test_an_edit_made_meanwhile_is_kept(tmp_path):
    path = tmp_path / "a.py"
    path.write_text(LEAK)
    stale = source.read(path)
    path.write_text("edited")
    with pytest.raises(Unreadable, match="changed since"):
        rewrite.write(stale, b"fixed")
    assert path.read_text() == "edited"


def test_it_imports_neither_torch_nor_what_it_checks(tmp_path):
    (tmp_path / "a.py").write_text(f"open('ran', 'w')\n{LEAK}")
    program = "import sys, adjourn._cli as c; print(c.main(['check']), 'torch' in sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, timeout=60
    )
    assert done.stdout.endswith("1 False\n") and not (tmp_path / "ran").exists()


def test_the_checker_stands_alone():
    for path in (ROOT / "src/adjourn/_check").glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("adjourn"):
                assert node.module.startswith("adjourn._check"), path


def test_every_rule_is_in_the_docs():
    text = (ROOT / "docs/check.md").read_text()
    assert all(f"### {code}" in text for code in ADVICE)
