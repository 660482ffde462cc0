"""What differs between gloo and NCCL, behind the one interface in `base.py`."""

from adjourn._torch.backends.base import Backend
from adjourn._torch.backends.gloo import Gloo
from adjourn._torch.backends.nccl import Nccl

KNOWN: tuple[Backend, ...] = Gloo(), Nccl()
