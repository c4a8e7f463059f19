"""A record of reads as a manifest holds it: legible only with the builder's own file.

The record has to name exact paths, and a version goes to people who should not learn them.
"""

import base64
import hashlib
import json
import zlib
from collections.abc import Sequence

from cryptography.fernet import Fernet, InvalidToken

from export_pipeline.reads.record import Read


def sealed(reads: Sequence[Read], secret: str) -> str:
    return _cipher(secret).encrypt(zlib.compress(json.dumps(reads).encode())).decode()


def unsealed(record: str | list[Read] | None, secret: str) -> list[Read] | None:
    """None if there is none, or it is another builder's. The first release sealed none."""
    if not isinstance(record, str):
        return record
    try:
        return json.loads(zlib.decompress(_cipher(secret).decrypt(record.encode())))
    except InvalidToken:
        return None


def _cipher(secret: str) -> Fernet:
    return Fernet(base64.urlsafe_b64encode(hashlib.sha256(secret.encode()).digest()))
