"""The script has a SIGURG handler and a faulthandler timer of its own."""

import faulthandler
import signal
import tempfile
import os
import time

import torch.distributed as dist

got, log = [], tempfile.TemporaryFile("w+")
signal.signal(signal.SIGURG, lambda *_: got.append(1))
dist.init_process_group("gloo")
os.kill(os.getpid(), signal.SIGURG)
dist.barrier()
faulthandler.dump_traceback_later(4, file=log)
dist.destroy_process_group()
time.sleep(6)
print(f"RESULT handler ran: {bool(got)}")
print(f"RESULT watchdog fired: {os.fstat(log.fileno()).st_size > 0}")
