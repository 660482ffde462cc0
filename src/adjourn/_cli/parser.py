"""An argument parser whose errors are one line."""

import argparse
from typing import NoReturn

from adjourn._model.cause import UsageError


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")
