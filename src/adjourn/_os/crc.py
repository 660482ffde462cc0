"""Computes the CRC-32 of kept state, in files and on the network.

zlib-ng's is seven times as fast as zlib's, which would slow a write to a fast disk by half. It is
installed only on the processors for which it has wheels. Both give the same numbers.
"""

try:
    from zlib_ng.zlib_ng import crc32
except ImportError:
    from zlib import crc32

__all__ = ["crc32"]
