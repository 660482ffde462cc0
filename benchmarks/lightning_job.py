"""The same job, in a script that imports Lightning."""

import sys

import lightning  # noqa: F401
from job import main

main(sys.argv[1])
