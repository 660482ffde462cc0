"""A thread leak under a memory limit. The failure must end the process, though no thread can start."""

import resource
import threading
import time
import psutil
import adjourn

with adjourn.process_group("gloo", close_timeout=1):
    size = psutil.Process().memory_info().vms
    resource.setrlimit(resource.RLIMIT_AS, (size + (200 << 20), resource.RLIM_INFINITY))
    while True:
        threading.Thread(target=time.sleep, args=(600,), daemon=True).start()
