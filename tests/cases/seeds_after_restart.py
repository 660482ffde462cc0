"""After a restart, what a package did at import holds as in a new process."""

import my_project
import os
import random
import subprocess
import sys
import time
import numpy
import torch  # noqa: F401

attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
seeded = f"{random.random():.3f} {numpy.random.rand():.3f}" == "0.844 0.549"
print("attempt", attempt, seeded, my_project.PID == os.getpid(), not os.path.exists(my_project.RUN))
open(my_project.RUN, "w").close()
if attempt == "0":
    status = [sys.executable, "-m", "adjourn", "status"]
    while b"ready" not in subprocess.check_output(status):  # so that the restart uses a standby
        time.sleep(1)
    sys.exit(1)
