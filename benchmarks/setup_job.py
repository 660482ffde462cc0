"""The same job, below 8 s of set-up."""

import time

from job import run

import adjourn

time.sleep(8)  # stands for loading data and building a model
adjourn.standby()
run()
