"""Makes data unreadable and unforgeable for whoever lacks a key. Launchers and ranks both use it.

The `cryptography` package does the work: AES-SIV seals, HKDF derives one key from another, and
scrypt turns a user's secret into a key. AES-SIV needs no nonce, and gives equal results for equal
data, which a store's compare-and-set relies on. So a sealed record could be played back at the same
place under the same key, and each job, round and attempt derives a key of its own against that.
"""

import base64
import binascii
import os

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt

_KEY_BYTES = 64
TAG_BYTES = 16
_FILLER = b"."  # older versions of the package refuse to seal empty data


def _expand(key: bytes, purpose: str) -> bytes:
    return HKDF(SHA256(), _KEY_BYTES, salt=None, info=_bytes(purpose)).derive(key)


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


class Seal:
    """A key, and what can be done with it."""

    def __init__(self, key: bytes) -> None:
        self.key = key
        self._cipher = AESSIV(_expand(key, "cipher"))

    @classmethod
    def random(cls) -> "Seal":
        return cls(os.urandom(_KEY_BYTES))

    @classmethod
    def of_secret(cls, secret: bytes) -> "Seal":
        """Returns the seal for a secret that a person may have chosen. It is slow, on purpose."""
        return cls(Scrypt(b"adjourn", _KEY_BYTES, n=1 << 14, r=8, p=1).derive(secret))

    def derive(self, purpose: str) -> "Seal":
        """Returns another seal, from which neither this one nor its siblings can be worked out."""
        return Seal(_expand(self.key, f"seal for {purpose}"))

    def close(self, text: str, place: str) -> str:
        """Returns the text sealed, as one line of ASCII that opens only at the same `place`."""
        sealed = self._cipher.encrypt(_FILLER + _bytes(text), [_FILLER + _bytes(place)])
        return base64.b64encode(sealed).decode()

    def open(self, sealed: str | bytes, place: str) -> bytes | None:
        """Returns what `close` was given, or None unless it had this key and this place."""
        try:
            opened = self._cipher.decrypt(base64.b64decode(sealed), [_FILLER + _bytes(place)])
        except (InvalidTag, binascii.Error, ValueError):
            return None
        return opened.removeprefix(_FILLER)

    def tag(self, text: str) -> bytes:
        """Returns `TAG_BYTES` that stand for the text, and that nobody else can compute."""
        return self._cipher.encrypt(_FILLER + _bytes(text), [b"tag"])[:TAG_BYTES]


# The seal of nodes that share no secret. It keeps out nobody who has adjourn.
PUBLIC = Seal(b"no secret")
