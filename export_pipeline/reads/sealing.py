"""A record of reads as a manifest holds it: legible only with the builder's own file.

The record has to name exact paths, and a version goes to people who should not learn them.
"""

import base64
import hashlib
import json
import os
import zlib
from collections.abc import Sequence

from export_pipeline.reads.record import Read

_SALT_BYTES = 16


def sealed(reads: Sequence[Read], secret: str) -> str:
    salt = os.urandom(_SALT_BYTES)
    masked = _masked(zlib.compress(json.dumps(reads).encode()), secret, salt)
    return base64.b64encode(salt + masked).decode()


def unsealed(record: str | list[Read] | None, secret: str) -> list[Read] | None:
    """None if there is none, or it is another builder's. The first release sealed none."""
    if not isinstance(record, str):
        return record
    try:
        data = base64.b64decode(record)
        return json.loads(zlib.decompress(_masked(data[_SALT_BYTES:], secret, data[:_SALT_BYTES])))
    except (zlib.error, ValueError):
        return None


def _masked(data: bytes, secret: str, salt: bytes) -> bytes:
    mask = hashlib.shake_256(secret.encode() + salt).digest(len(data))
    return bytes(a ^ b for a, b in zip(data, mask, strict=True))
