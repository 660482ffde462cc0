"""What differs between backends, behind the one interface in `base.py`."""

from adjourn._torch.backends.base import BROKEN, TIMEOUT, Backend
from adjourn._torch.backends.gloo import Gloo
from adjourn._torch.backends.nccl import Nccl
from adjourn._torch.backends.other import OtherAccelerator

__all__ = ["BROKEN", "GLOO", "KNOWN", "TIMEOUT", "Backend"]

GLOO = Gloo()
KNOWN: tuple[Backend, ...] = GLOO, Nccl(), OtherAccelerator()
