"""Vocabulary files, and where each row goes when one replaces another."""

import collections
import functools
import itertools
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.samples.decoding import read_text
from export_pipeline.transforms.text import bulleted

MAX_CHARACTERS = 1_000_000_000
_SPECIALS = ("", "[MASK]", "[UNK]")


def specials_of(tokens: list[str]) -> list[str]:
    """The mask and the unknown tokens with which Keras's `get_vocabulary()` begins."""
    return list(itertools.takewhile(_SPECIALS.__contains__, tokens))


def read_tokens(file: Path) -> list[str]:
    """One token a line. Only a line break separates: a space can be a token."""
    tokens = read_text(file, MAX_CHARACTERS).split("\n")
    while tokens and not tokens[-1]:
        tokens.pop()
    return tokens


@dataclass(frozen=True)
class Change:
    """From one list of tokens to another."""

    old: list[str]
    new: list[str]

    @classmethod
    def between(cls, old: Path, new: Path) -> "Change":
        change = cls(_distinct_tokens(old), _distinct_tokens(new))
        if not (change.mapping >= 0).any():
            raise ExportError(
                f"{old} and {new} have no token in common. Each must hold one token a line, "
                "and nothing else."
            )
        return change

    @functools.cached_property
    def mapping(self) -> np.ndarray:
        """For each new token, its old position or -1."""
        positions = {token: position for position, token in enumerate(self.old)}
        mapping = np.array([positions.get(token, -1) for token in self.new], np.int64)
        if (specials := specials_of(self.old)) == specials_of(self.new):
            mapping[: len(specials)] = range(len(specials))  # Each unknown bucket has one name.
        return mapping

    @property
    def lone_specials(self) -> list[str]:
        """Keras's special tokens that only one side has."""
        sides = ((self.old, self.new), (self.new, self.old))
        return [token for one, other in sides for token in specials_of(one) if token not in other]

    @property
    def growth(self) -> int:
        return len(self.new) - len(self.old)

    def rows(self, count: int, offset: int) -> np.ndarray:
        """The old row of each new one, where `count` rows hold the old tokens from `offset` on."""
        tokens = np.where(self.mapping < 0, -1, self.mapping + offset)
        return np.concatenate([np.arange(offset), tokens, np.arange(offset + len(self.old), count)])


def _distinct_tokens(file: Path) -> list[str]:
    tokens = read_tokens(file)
    if not tokens:
        raise ExportError(f"{file} is empty. A vocabulary has one token a line.")
    repeats = max(specials_of(tokens).count("[UNK]") - 1, 0)
    if len(set(tokens)) < len(tokens) - repeats:
        lines = collections.defaultdict(list)
        for number, token in enumerate(tokens, 1):
            lines[token].append(str(number))
        twice = (f"{t!r} on lines {', '.join(at[:5])}" for t, at in lines.items() if len(at) > 1)
        raise ExportError(f"{file} has duplicate tokens. Keep one of each:{bulleted(twice)}")
    return tokens
