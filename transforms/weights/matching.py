"""Pairs stored weights with a model's: by object path, a wrapper aside, and else by name."""

import collections
import difflib
import itertools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from export_pipeline.transforms.checkpoint.patterns import names_any
from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.text import SHOWN, bulleted
from export_pipeline.transforms.weights.inventory import Weight

Weights = Mapping[str, Weight]
_Spellings = dict[str, list[str]]
"""What each weight can be called, by its key."""

_DEEPEST_WRAPPER = 3
_USUAL_WRAPPER = re.compile(r"(model|module|net|network|sequential|functional)(_\d+)?")


@dataclass(frozen=True)
class Rules:
    scope: str = ""
    into: str = ""
    rename: Mapping[str, str] = field(default_factory=dict)
    ignore: Sequence[str] = ()


@dataclass(frozen=True)
class Matching:
    pairs: dict[str, str]
    """The stored key for each key of the model, optimizer state included."""
    missing: list[Weight]
    """Weights that the model needs, and that nothing stored matches."""
    unused: list[Weight]
    """Stored weights in scope that have no place in the model."""
    ignored: list[Weight]


@dataclass
class _Side:
    paths: _Spellings
    names: _Spellings

    @property
    def keys(self) -> set[str]:
        return self.paths.keys() | self.names.keys()

    @property
    def spellings(self) -> list[str]:
        return [text for kind in (self.paths, self.names) for own in kind.values() for text in own]


def match(model: Weights, needed: Collection[str], stored: Weights, rules: Rules) -> Matching:
    """Pairs what it can. `needed` are the keys of the model that must not stay as they are."""
    ours, theirs = _side(model, needed, rules.into, "into"), _side(stored, (), rules.scope, "scope")
    in_scope, wanted = theirs.keys, ours.keys & set(needed)
    renamed = _rename(theirs, ours, rules)
    skipped_ours, skipped_theirs = (_ignored(side, rules.ignore) for side in (model, stored))
    voters = {key for key in in_scope - skipped_theirs if stored[key].role == "weight"}
    pairs = _pair_weights(ours, theirs, wanted, voters, wanted - skipped_ours)
    # Counters lie outside the wrapper, and a new name may have been given in full.
    loose = renamed | {key for key in in_scope if stored[key].role != "weight"}
    for own in (ours.paths, ours.names):
        pairs |= _pair_equal(own, {k: theirs.paths[k] for k in loose & theirs.paths.keys()}, pairs)
    skipped_ours |= {key for key, other in pairs.items() if other in skipped_theirs}
    skipped_theirs |= {other for key, other in pairs.items() if key in skipped_ours}
    pairs |= _pair_optimizer_state(model, stored, pairs, rules)
    return Matching(
        pairs={
            key: other
            for key, other in pairs.items()
            if not {key, model[key].owner} & skipped_ours and other not in skipped_theirs
        },
        missing=[model[key] for key in sorted(wanted - skipped_ours - pairs.keys())],
        unused=[stored[key] for key in sorted(voters - skipped_theirs - set(pairs.values()))],
        ignored=[model[key] for key in sorted(skipped_ours & ours.keys)],
    )


def refuse_unmatched(missing: Sequence[Weight], unused: Sequence[Weight], origin: object) -> None:
    """Raises unless both lists are empty, and names the near misses."""
    parts = []
    if missing:
        lines = [weight.label + _near_miss(weight, unused) for weight in missing[:SHOWN]]
        lines += [weight.label for weight in missing[SHOWN:]]
        parts.append(f"{origin} holds nothing for these weights of the model:{bulleted(lines)}")
    if unused:
        lines = [weight.label for weight in unused]
        parts.append(f"The model has no place for these weights of {origin}:{bulleted(lines)}")
    if parts:
        advice = "Narrow the step with `scope` or `into`, or list them under `rename` or `ignore`."
        raise ExportError("\n".join([*parts, advice]))


def find(weights: Weights, wanted: str) -> Weight:
    """The one weight that a user means by a path, a name, or a part of either."""
    candidates = [weight for weight in weights.values() if weight.role == "weight"]
    text = wanted.removesuffix(":0")
    found = [w for w in candidates if text in (w.key, *w.spellings)]
    found = found or [w for w in candidates if any(s.endswith(f"/{text}") for s in w.spellings)]
    found = found or [w for w in candidates if names_any(text, w.spellings)]
    if len(found) > 1:
        raise ExportError(f"{wanted!r} could be any of:{bulleted(w.label for w in found)}")
    if not found:
        ranked = sorted(candidates, key=lambda weight: -_likeness([text], weight.spellings))
        raise ExportError(
            f"There is no weight {wanted!r}. The nearest:{bulleted(w.label for w in ranked)}"
        )
    return found[0]


def holds_scope(weights: Weights, scope: str) -> bool:
    return any(_without(w.spellings, scope) for w in weights.values() if w.role == "weight")


def _side(weights: Weights, needed: Collection[str], scope: str, setting: str) -> _Side:
    """The spellings of all that lies in `scope`, with the scope taken off."""
    # TF2 optimizer state is numbered, so only its structure can be trusted.
    named = {
        key: weight
        for key, weight in weights.items()
        if weight.role in ("weight", "counter") or key in needed or not weight.paths
    }
    paths = {key: _with_public(weight.paths) for key, weight in named.items()}
    names = _within({key: [weight.name] for key, weight in named.items() if weight.name}, scope)
    unwrapped = {key: [path.partition("/")[2] for path in own] for key, own in paths.items()}
    side = _Side(_within(paths, scope) or _within(unwrapped, scope), names)
    if scope and not side.keys:
        heads = {head for w in named.values() for s in w.spellings[:1] for head in _fronts(s, 2)}
        ranked = sorted(
            heads or map(str, named), key=lambda head: (-_likeness([scope], [head]), head)
        )
        raise ExportError(f"`{setting}: {scope}` matches no weight. There are:{bulleted(ranked)}")
    return side


def _with_public(paths: Sequence[str]) -> list[str]:
    """Keras 3 keeps `kernel` in `_kernel`."""
    return list(dict.fromkeys([*paths, *(re.sub(r"(^|/)_", r"\1", path) for path in paths)]))


def _without(texts: Iterable[str], front: str) -> list[str]:
    start = f"{front}/" if front else ""
    return [text.removeprefix(start) for text in texts if text.startswith(start)]


def _within(spellings: _Spellings, front: str) -> _Spellings:
    return {key: rest for key, own in spellings.items() if (rest := _without(own, front))}


def _fronts(text: str, depth: int = _DEEPEST_WRAPPER) -> list[str]:
    parts = text.split("/")[:-1]
    return ["/".join(parts[:count]) for count in range(1, min(depth, len(parts)) + 1)]


def _ignored(weights: Weights, patterns: Sequence[str]) -> set[str]:
    return {k for k, w in weights.items() if any(names_any(p, w.spellings) for p in patterns)}


def _rename(theirs: _Side, ours: _Side, rules: Rules) -> set[str]:
    """Renames in place. A renamed weight answers to its new spellings alone."""
    changes = {}
    for entry in rules.rename.items():
        old, new = (f"{text.strip('/')}/".removeprefix(f"{rules.scope}/")[:-1] for text in entry)
        # Written the other way round, an entry can still mean only one thing.
        if not names_any(old, theirs.spellings) and names_any(old, ours.spellings):
            old, new = new, old
        if not names_any(old, theirs.spellings):
            raise ExportError(
                f"`rename` has {entry[0]!r}, which is part of no stored weight's name."
            )
        changes[old] = new
    if not changes:
        return set()
    either = "|".join(map(re.escape, sorted(changes, key=len, reverse=True)))
    pattern = re.compile(f"(?<![^/])({either})(?![^/])")
    renamed = {
        k
        for kind in (theirs.paths, theirs.names)
        for k in kind
        if any(map(pattern.search, kind[k]))
    }
    for kind in (theirs.paths, theirs.names):
        for key in renamed & kind.keys():
            texts = (
                pattern.sub(lambda m: changes[m[1]], t) for t in filter(pattern.search, kind[key])
            )
            kind[key] = ["/".join(filter(None, text.split("/"))) for text in texts]
    return renamed


def _pair_weights(
    ours: _Side, theirs: _Side, wanted: set[str], voters: set[str], required: set[str]
) -> dict[str, str]:
    def attempt(own: _Spellings, other: _Spellings, taken: dict[str, str]) -> dict[str, str]:
        wrappers = _best_wrappers(own, other, wanted, voters, other is theirs.paths)
        return _pair_equal(_within(own, wrappers[0]), _within(other, wrappers[1]), taken)

    pairs = attempt(ours.paths, theirs.paths, {})
    if not required <= pairs.keys():
        # One layer more or less shifts every later path, and then only names are right.
        by_name = attempt(ours.names, theirs.names, {})
        pairs = by_name if required <= by_name.keys() else pairs
    for own, other in (
        (ours.names, theirs.names),
        (ours.paths, theirs.names),
        (ours.names, theirs.paths),
    ):
        pairs |= attempt(own, other, pairs)
    return pairs


def _best_wrappers(
    own: _Spellings, other: _Spellings, wanted: set[str], voters: set[str], other_is_paths: bool
) -> tuple[str, str]:
    """The fronts, on our side and theirs, without which most weights are spelt alike."""
    holding = [{f for text in own.get(key, ()) for f in _fronts(text)} for key in wanted]
    around_all = set.intersection(*holding) if holding else set()
    rests = {f: {t for ts in _within(own, f).values() for t in ts} for f in ("", *around_all)}
    votes = collections.defaultdict(set)
    for key in voters & other.keys():
        for text in other[key]:
            # The front of a name is a scope, which is the user's to choose, or else Keras's own.
            fronts = [f for f in _fronts(text) if other_is_paths or _USUAL_WRAPPER.fullmatch(f)]
            for front, mine in itertools.product(("", *fronts), rests):
                [rest] = _without([text], front)
                if rest in rests[mine] and not _are_two_layers(mine, front, rest):
                    votes[mine, front].add(key)
    return min(votes, key=lambda fs: (-len(votes[fs]), len("".join(fs)), fs), default=("", ""))


def _are_two_layers(mine: str, front: str, rest: str) -> bool:
    """`dense/kernel` and `head/kernel` are not one weight in two wrappers."""
    is_usual = any(map(_USUAL_WRAPPER.fullmatch, (mine, front)))
    return bool(mine and front) and "/" not in rest and not is_usual


def _pair_equal(own: _Spellings, other: _Spellings, taken: dict[str, str]) -> dict[str, str]:
    """New pairs whose spellings are equal and unique, each weight's best spelling first."""
    mine, theirs = _unique(own), _unique(other)
    ranked = sorted(
        (own[key].index(text), text, key) for text, key in mine.items() if text in theirs
    )
    pairs: dict[str, str] = {}
    used = set(taken.values())
    for _, text, key in ranked:
        if key not in taken and key not in pairs and theirs[text] not in used:
            pairs[key] = theirs[text]
            used.add(theirs[text])
    return pairs


def _unique(spellings: _Spellings) -> dict[str, str]:
    """The key for each spelling that only one weight has, or has first."""
    ranks = collections.defaultdict(list)
    for key, own in spellings.items():
        for text in set(own):
            ranks[text].append((own.index(text), key))
    best = {text: sorted(claims)[:2] for text, claims in ranks.items()}
    return {text: top[0][1] for text, top in best.items() if len(top) == 1 or top[0][0] < top[1][0]}


def _pair_optimizer_state(
    model: Weights, stored: Weights, pairs: dict[str, str], rules: Rules
) -> dict[str, str]:
    """Slots follow their weights. The rest goes by its attribute, or by its key among several."""
    theirs = collections.defaultdict(list)
    for key, weight in stored.items():
        theirs[weight.role, weight.owner, weight.slot].append(key)
    found = {}
    for key, weight in model.items():
        if weight.slot is None or key in pairs or (weight.owner and weight.owner not in pairs):
            continue
        if rules.into and not weight.owner:
            continue
        others = theirs[weight.role, pairs.get(weight.owner or ""), weight.slot]
        if key in others:
            found[key] = key
        elif len(others) == 1 and (weight.owner or weight.role == "optimizer"):
            found[key] = others[0]
    return found


def _near_miss(weight: Weight, others: Sequence[Weight]) -> str:
    likeness = {other.label: _likeness(weight.spellings, other.spellings) for other in others}
    nearest = sorted(likeness, key=lambda label: -likeness[label])[:2]
    close = [label for label in nearest if likeness[label] >= max(0.3, likeness[nearest[0]] - 0.05)]
    return f"; nearest: {', '.join(close)}" if close else ""


def _likeness(texts: Sequence[str], others: Sequence[str]) -> float:
    """Compares first paths and names; `Variable` is every unnamed variable's name."""
    ours, theirs = ({*side[:1], *side[-1:]} - {"Variable"} for side in (texts, others))
    ratios = (difflib.SequenceMatcher(None, a, b).ratio() for a in ours for b in theirs)
    return max(ratios, default=0)
