"""The masked CRC-32C that guards every block and tensor of a checkpoint."""

import google_crc32c
import numpy as np


class Checksum:
    def __init__(self, data: bytes = b"") -> None:
        self._crc = google_crc32c.value(data)

    def add(self, data: bytes | np.ndarray) -> None:
        """An array must be a flat run of bytes."""
        self._crc = google_crc32c.extend(self._crc, data)

    @property
    def masked(self) -> int:
        return ((self._crc >> 15 | self._crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
