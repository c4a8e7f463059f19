"""Text that others wrote, on its way to a terminal."""

import re
import sys

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_LONGEST_LINE = 1 << 16
_TAIL_LINES = 12


def safe(value: object) -> str:
    """Any value as text, with control characters spelled out. Newlines and tabs stay."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], str(value))


class OutputStream:
    """One of a child's output streams. It keeps the last lines, and may echo each to stderr."""

    def __init__(self, *, echo: bool) -> None:
        self.tail: list[str] = []
        self._echo = echo
        self._unfinished = b""

    def feed(self, data: bytes) -> None:
        *lines, self._unfinished = (self._unfinished + data).split(b"\n")
        self._take(lines)
        if len(self._unfinished) > _LONGEST_LINE:
            self.finish()

    def finish(self) -> None:
        if self._unfinished:
            self._take([self._unfinished])
        self._unfinished = b""

    def _take(self, raw_lines: list[bytes]) -> None:
        lines = [_as_last_drawn(line.decode(errors="replace")) for line in raw_lines]
        self.tail = (self.tail + lines)[-_TAIL_LINES:]
        if self._echo and lines:
            sys.stderr.write("".join(f"{safe(line)}\n" for line in lines))
            sys.stderr.flush()


def _as_last_drawn(line: str) -> str:
    """What a line that redraws itself, as progress bars do, showed in the end."""
    return _COLOURS.sub("", line.rstrip("\r").rpartition("\r")[2]).replace("\b", "")
