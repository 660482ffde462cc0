"""The same job, in a script that imports Lightning."""

import lightning  # noqa: F401
from job import run

run()
