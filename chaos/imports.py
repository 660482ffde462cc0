"""Installed libraries that change something as they are imported, for the generated programs.

A program with one of these runs with restarts allowed, so its standbys make the same import beside
it. It calls the library's `begin` straight after the import, and prints what `end` returns once
they have had time for that. `programs.py` explains the notation.
"""

IMPORTS = {
    "import-opens-a-log": """
        logging.basicConfig(filename=NAME, filemode="<<w|a>>", level="INFO")
        logging.info("imported")
        begin = lambda: logging.info("begun")
        end = lambda: logging.info("ended")
    """,
    "import-clears-a-folder": """
        shutil.rmtree(NAME, ignore_errors=True)
        os.makedirs(NAME)
        begin = lambda: pathlib.Path(NAME, "result").write_text("$number")
        end = lambda: os.listdir(NAME)
    """,
    "import-moves-the-last-run-aside": """
        if os.path.exists(NAME):
            <<os.replace|shutil.move>>(NAME, f"{NAME}.old")
        begin = lambda: pathlib.Path(NAME).write_text("$number")
        end = lambda: os.path.exists(NAME)
    """,
    "import-takes-a-lock": """
        lock = open(f"{NAME}.lock", "a")
        take = lambda: fcntl.<<flock|lockf>>(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        take()
        def begin():
            global lock
            lock.close()
            lock = open(f"{NAME}.lock", "a")
        end = take
    """,
    "import-binds-a-socket": """
        def serve():
            server = socket.socket(socket.AF_UNIX)
            server.bind(f"\\0{os.getcwd()[-60:]}/{NAME}")
            return server
        begin = serve().close
        end = lambda: serve().close()
    """,
    "import-runs-a-program": """
        <<os.system|subprocess.getoutput>>(f"echo started >> {NAME}")
        begin = end = lambda: pathlib.Path(NAME).read_text().split()
    """,
}
LIBRARY_HEAD = """\
import fcntl, logging, os, pathlib, shutil, socket, subprocess
NAME = f"lab-{os.environ['RANK']}"
"""
