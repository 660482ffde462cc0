"""Where a standby pauses. The scripts run here, in pytest's process, with no launcher."""

import logging
import os
import random
import sys
import textwrap
import warnings

import pytest

from adjourn._launch.standby import pause_point
from adjourn._os import source_code


class Paused(BaseException):
    pass


@pytest.fixture
def pause_of(tmp_path, monkeypatch):
    """Runs a script as a standby would, and gives the line before which it pauses."""
    monkeypatch.chdir(tmp_path)
    for name in "path", "argv":
        monkeypatch.setattr(sys, name, list(getattr(sys, name)))
    monkeypatch.setattr(source_code, "texts", {})
    monkeypatch.setattr(source_code, "stamps", {})
    monkeypatch.setattr(logging.root, "handlers", [])
    environment = dict(os.environ)

    def play(source):
        path = tmp_path / "train.py"
        path.write_bytes(
            source if isinstance(source, bytes) else textwrap.dedent(source).lstrip("\n").encode()
        )
        code = compile(source_code.read_and_remember(str(path)), path, "exec", dont_inherit=True)

        def pause(frame, effect):
            point.stop()
            raise Paused(frame.f_lineno)

        point = pause_point.PausePoint((), pause, lambda *_: None, pytest.fail, pytest.fail)
        try:
            with warnings.catch_warnings():
                point.start()
                try:
                    exec(code, {"__name__": __name__, "__file__": str(path)})
                finally:
                    point.stop()
        except Paused as paused:
            return paused.args[0]
        finally:
            assert os.listdir(tmp_path) == ["train.py"]

    yield play
    os.environ.clear()
    os.environ.update(environment)


SAFE = [
    '"""A docstring."""',
    "import json, os.path as osp",
    "from typing import TYPE_CHECKING, Optional, TypeVar\nif TYPE_CHECKING:\n    print('never')\nT = TypeVar('T')\nMaybe = Optional[int]",
    "try:\n    import nonesuch\nexcept ImportError:\n    nonesuch = None\nelse:\n    print('never')",
    "os.environ['HF_HOME'] = os.path.join(os.path.expanduser('~'), 'cache')",
    "os.environ.setdefault('TOKENIZERS_PARALLELISM', 'false')",
    "os.environ.update({'A': '1'}, B=str(2))\ndel os.environ['A']",
    "for name in ('OMP', 'MKL'):\n    os.environ[f'{name}_THREADS'] = '1'",
    "RANK = int(os.environ.get('RANK', 0))\nDEBUG = os.getenv('DEBUG', '').lower() in ('1', 'true')",
    "sys.path.insert(0, os.path.dirname(os.path.dirname(os.path.realpath(__file__))))",
    "ROOT = Path(__file__).resolve().parents[1]\nif str(ROOT) not in sys.path:\n    sys.path.append(str(ROOT / 'src'))",
    "sys.path += ['..']\nsys.path = [p for p in sys.path if not p.endswith('zip')]",
    "warnings.filterwarnings('ignore', category=FutureWarning)",
    "with warnings.catch_warnings():\n    warnings.simplefilter('ignore')\n    import decimal",
    "logging.basicConfig(format='%(message)s', handlers=[logging.StreamHandler(sys.stdout)])",
    "log = logging.getLogger('mine')\nlog.setLevel(logging.INFO)\nlog.propagate = False\nlogging.getLogger('theirs').setLevel(40)",
    "def train(model, lr: float = 1e-3, *, names=()):\n    print('never')",
    "from dataclasses import dataclass, field\n@dataclass(frozen=True)\nclass Config:\n    sizes: list[int] = field(default_factory=lambda: [1])",
    "class Net:\n    @property\n    def size(self): ...\n    @size.setter\n    def size(self, value): ...\n    @staticmethod\n    def load(): ...",
    "import enum\nclass Stage(enum.Enum):\n    FIT = enum.auto()\nSTAGES = [stage for stage in Stage]",
    "MODELS = {}\ndef register(name):\n    def add(kind):\n        MODELS[name] = kind\n        return kind\n    return add\n@register('net')\nclass Registered: ...",
    "def get_logger(name):\n    return logging.getLogger(name)\nlogger = get_logger(__name__)",
    "import math; from os import environ as env; env['PI'] = str(math.sqrt(9))",
    "SIZES = {\n    'small': 1 << 4,\n    'large': max(2, 3) * 8,\n}",
    "assert sys.version_info >= (3, 8)\nif sys.version_info.major < 3:\n    raise SystemExit",
    "import re\nsys.argv[0] = re.sub(r'(-script\\.pyw|\\.exe)?$', '', sys.argv[0])",
]
# Each must not run. `line_of` says which of its lines is the one.
UNSAFE = [
    "print('starting')",
    "open('log', 'w')",
    "os.mkdir('run')",
    "Path('run').mkdir()",
    "Path('train.py').replace('moved.py')",
    "RESUME = os.path.exists('checkpoint')",
    "LATEST = Path('latest').resolve()",
    "LATEST = (Path(__file__).parent / 'latest').resolve()",
    "import time\nSTART = time.time()",
    "import time\ndef train(start=time.time()): ...",
    "import time\nclass Run:\n    start = time.time()",
    "import random\nrandom.seed()",
    "import uuid\nos.environ['RUN'] = uuid.uuid4().hex",
    "logging.basicConfig(filename='log')",
    "options = {'filename': 'log'}\nlogging.basicConfig(**options)",
    "logging.basicConfig(handlers=[logging.FileHandler('log')])",
    "logging.getLogger('mine').warning('starting')",
    "import atexit\n@atexit.register\ndef save(): ...",
    "from os import mkdir as len\nlen('run')",
    "str = os.mkdir; str('run')",
    "for str in [os.mkdir]: str('run')",
    "[str('run') for str in [os.mkdir]]",
    "list(map(os.mkdir, ['run']))",
    "sorted(['run'], key=os.mkdir)",
    "import functools\nmake = functools.partial(os.mkdir, 'run')\nmake()",
    "def prepare():\n    os.mkdir('run')\nprepare()\n",
    "class Base:\n    def __init_subclass__(cls):\n        os.mkdir('run')\nclass Child(Base): ...\n",
    "try:\n    import nonesuch\nexcept ImportError:\n    print('slow path')",
    "for line in sys.stdin: pass",
    "while True: pass",
    "with open('log', 'w'): pass",
    "exec('import os; os.mkdir(\"run\")')",
    "sys.exit(0)",
    "raise KeyError",
]
OPENING = "import logging, os, sys, warnings\nfrom pathlib import Path\n"


def line_of(unsafe):
    lines = unsafe.splitlines()
    inner = [
        n
        for n, line in enumerate(lines, 1)
        if line.strip() in ("os.mkdir('run')", "@atexit.register")
    ]
    return inner[0] if inner else len(lines)


@pytest.mark.parametrize("source", SAFE)
def test_it_gets_past(pause_of, source):
    assert pause_of(OPENING + source) is None


@pytest.mark.parametrize("source", UNSAFE)
def test_it_pauses_before(pause_of, source):
    assert pause_of(OPENING + source) == 2 + line_of(source)


@pytest.mark.parametrize("seed", range(10))
def test_any_safe_opening_leads_to_the_first_unsafe_line(pause_of, seed):
    rng = random.Random(seed)
    for _ in range(10):
        opening = OPENING + "".join(f"{part}\n" for part in rng.sample(SAFE, rng.randrange(12)))
        unsafe = rng.choice(UNSAFE)
        assert pause_of(f"{opening}{unsafe}\nos.mkdir('later')") == opening.count("\n") + line_of(
            unsafe
        )


def test_a_console_script_is_followed_into_its_main(pause_of):
    source = """
        import sys
        def main():
            import json
            print("starting")
        sys.exit(main())
    """
    assert pause_of(source) == 4


@pytest.mark.parametrize(
    "source",
    [
        b"\xef\xbb\xbfimport os\r\nNAME = 'caf\xc3\xa9'\r\nprint(NAME)\r\n",
        b"# coding: latin-1\nNAME = 'caf\xe9'\nprint(NAME)",
        b"import os\x0c\nif os:\n\tprint('tab')",
        b"import os\rimport sys\rprint('old line ends')\r",
    ],
)
def test_a_file_as_editors_save_it(pause_of, source):
    assert pause_of(source) == 3
