"""A cleaner of temporary files removes the job's folder, and then a rank fails once."""

import os
import shutil
import time

if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    time.sleep(2)
    if os.environ["RANK"] == "0":
        shutil.rmtree(os.environ.get("ADJOURN_JOB", "nothing-here"), ignore_errors=True)  # a cleaner of /tmp
        raise ValueError("one passing fault")
    time.sleep(30)
print("RESULT done")
