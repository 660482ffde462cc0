"""The argument parser that the `adjourn` commands share."""

import argparse
from typing import NoReturn

from adjourn._model.cause import UsageError


class Parser(argparse.ArgumentParser):
    """An argument parser that raises a one-line `UsageError`, where argparse would exit."""

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")
