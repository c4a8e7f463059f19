"""Deciding what a port does. Nothing is changed or written here."""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import ml_dtypes
import tensorflow as tf

from export_pipeline.transforms.checkpoint.encoding import (
    Encoding,
    Int8,
    encoding_for,
    stored_bytes,
)
from export_pipeline.transforms.checkpoint.patterns import Patterns
from export_pipeline.transforms.errors import ExportError
from export_pipeline.transforms.graph.alternatives import swappable_functions
from export_pipeline.transforms.graph.body import Ref
from export_pipeline.transforms.graph.flow import Flow, Place
from export_pipeline.transforms.precision import survey
from export_pipeline.transforms.precision.mixed import MODERATE, MixedPlanner
from export_pipeline.transforms.precision.plan import Plan, TensorPlan
from export_pipeline.transforms.precision.usage import HALVES, WeightUsage, gathers_rows
from export_pipeline.transforms.precisions import precision_named
from export_pipeline.transforms.savedmodel.draft import Draft
from export_pipeline.transforms.savedmodel.state import Variable
from export_pipeline.transforms.traversal import tied_groups

Choice = tuple[str, str]
"""A storage type, and why it was chosen."""

_TINY_WEIGHTS = 1e-15, 2.0**-18
"""float16 rounds these by about 1% or more. Smaller ones have died: no feature is that large."""
_HUGE_BIAS = 100


class PrecisionPlanner:
    """Plans ports of one draft, reading its weights at most once."""

    def __init__(self, draft: Draft, source_precision: str, keep: Iterable[str] = ()) -> None:
        self.draft, self.source_precision, self.keep = draft, source_precision, Patterns(keep)
        self._flows, self._names = draft.flows(), draft.weight_names()
        self._saved = draft.saved_variables().keys()

    def plan(self, precision: str | None, choices: Mapping[str, Choice] | None = None) -> Plan:
        """`choices` gives each of `candidates` its storage, for `auto`."""
        dropped = self._dropped()
        if precision is None:
            tensors = [self._as_it_is(key, "as the source has it") for key in self.draft.weights]
            return Plan(None, self.source_precision, tensors, dropped)
        wanted = precision_named(precision)
        if choices is None:
            if not wanted.storage or wanted.is_searched:
                raise ExportError(f"`precision: {precision}` has no plan until it is searched.")
            choices = dict.fromkeys(self.draft.weights, (wanted.storage, f"{precision} asked"))
        plans = {key: self._tensor(key, choices.get(key)) for key in self.draft.weights}
        compute = tf.as_dtype(wanted.compute)
        mixed = MixedPlanner(self.draft, compute, self.keep) if compute in HALVES else None
        for group in self._groups([key for key, plan in plans.items() if plan.encoding]):
            plans |= self._narrow_in_memory([plans[key] for key in group], mixed)
        tensors = list(plans.values())
        ops = mixed.plan_ops(tensors, self._usages, self._biases()) if mixed else []
        warnings = list(self._warnings()) if wanted.is_narrow else []
        return Plan(precision, self.source_precision, tensors, dropped, ops, warnings)

    @functools.cached_property
    def candidates(self) -> list[str]:
        """The weights that may be stored narrow."""
        return [key for key in self.draft.weights if not self._held_back(key)]

    def encoding(self, key: str, storage: str) -> Encoding | str:
        """How a candidate is stored in this type, or why it cannot be."""
        shape, peak = self.draft.weights[key].tensor.shape, self._peaks[key]
        if not math.isfinite(peak):
            return "holds NaN or infinity"
        encoding = encoding_for(storage, shape, self._usages[key].summed_axes())
        limits = ml_dtypes.finfo(encoding.range_of)
        if peak > float(limits.max):
            return f"its largest value, {peak:.3g}, is beyond {storage}"
        if 0 < peak < float(limits.smallest_normal):
            return f"its largest value, {peak:.3g}, is too small for {storage}"
        if storage in ("float16", "bfloat16") and (why := self._raw_feature(key, storage)):
            return why
        if isinstance(encoding, Int8) and encoding.tail_bits and self._usages[key].only_gathered:
            return f"as {storage} it could not stay narrow in memory"
        exact = 1 if isinstance(encoding, Int8) else 2 / float(limits.eps)
        if peak > exact and self._largest_id(key) > exact:
            return f"it holds whole numbers, such as ids, that {storage} would change"
        return encoding

    def why_not_int8(self, key: str) -> str | None:
        """Why a weight cannot be int8 in memory."""
        encoding = self._held_back(key) or self.encoding(key, "int8")
        if isinstance(encoding, str):
            return f"its weight stays float32: {encoding}"
        is_free = self._usages[key].flow.exclusive
        return None if is_free else "its weight shares a function's argument with another"

    def _raw_feature(self, key: str, storage: str) -> str | None:
        """Signs of an input so large that rounding harms it, which made-up inputs would miss."""
        usage, (least, most) = self._usages[key], _TINY_WEIGHTS
        if not usage.weighs_raw_inputs(self._flows):
            return None
        large = (k for k, peak in self._peaks.items() if peak > _HUGE_BIAS * self._peaks[key] > 0)
        if any(self._usages[bias].is_bias_of(usage) for bias in large):
            return "its huge bias may cancel a large input, such as a year"
        peaks = survey.peaks_along(self.draft.chunks(key), usage.shape, usage.summed_axes()[0])
        is_lost = storage == "float16" and ((least < peaks) & (peaks < most)).any()
        return "an input has tiny weights, as a timestamp has" if is_lost else None

    def _largest_id(self, key: str) -> float:
        """Whole numbers that are summed in a product are a model that was quantised before."""
        usage = self._usages[key]
        if usage.is_multiplied:
            return 0
        return survey.largest_whole(
            self.draft.chunks(key), usage.shape[-1] if usage.shape[1:] else 1
        )

    @functools.cached_property
    def _usages(self) -> dict[str, WeightUsage]:
        return {
            key: WeightUsage(self.draft.program, self._flow(w.variables), w.tensor.shape)
            for key, w in self.draft.weights.items()
        }

    @functools.cached_property
    def _peaks(self) -> dict[str, float]:
        sizes = {
            key: weight.tensor.stored_bytes
            for key, weight in self.draft.weights.items()
            if self.draft.dtype_in_memory(key) == tf.float32
        }
        return survey.for_each("reading", sizes, lambda key: survey.peak(self.draft.chunks(key)))

    def _tensor(self, key: str, choice: Choice | None) -> TensorPlan:
        wide = replace(self._as_it_is(key, self._held_back(key) or ""), encoding=None)
        if wide.reason or not choice:
            return wide
        storage, reason = choice
        if storage == "float32":
            return replace(wide, reason=reason)
        encoding = self.encoding(key, storage)
        if isinstance(encoding, str):
            return replace(wide, reason=encoding)
        if isinstance(encoding, Int8) and stored_bytes(encoding) >= wide.bytes / 2:
            return self._tensor(key, ("float16", f"{storage} with its scales would be no smaller"))
        return replace(wide, encoding=encoding, reason=reason)

    def _as_it_is(self, key: str, reason: str) -> TensorPlan:
        weight, memory = self.draft.weights[key], self.draft.dtype_in_memory(key).name
        tensor = weight.tensor
        return TensorPlan(key, tensor.shape, tensor.stored_bytes, memory, weight.encoding, reason)

    def _held_back(self, key: str) -> str | None:
        if (dtype := self.draft.dtype_in_memory(key)) != tf.float32:
            return f"{dtype.name} is left alone"
        if pattern := self._kept_by(key):
            return f"keep_float32 has {pattern!r}"
        if self.draft.objects and key not in self._saved:
            return "its owner restores it in a way of its own"
        return self._usages[key].needs_float32()

    def _kept_by(self, key: str) -> str | None:
        names = [*self._names[key]]
        for use in self._usages[key].value_uses:
            names += [use.node.name, use.node.op]
        return self.keep.match(*names)

    def _biases(self) -> set[str]:
        return {
            key
            for key, peak in self._peaks.items()
            if len(self._usages[key].shape) == 1 and peak <= MODERATE[1] and not self._kept_by(key)
        }

    def _flow(self, variables: Iterable[Variable]) -> Flow:
        return self._flows.of_variable(*(variable.node for variable in variables))

    def _groups(self, keys: list[str]) -> Iterator[list[str]]:
        """Weights that pass through one argument of one function must share a type in memory."""
        places = [(key, place) for key in keys for place in self._usages[key].flow.places]
        last_at = {place: key for key, place in places}
        return tied_groups((key, last_at[place]) for key, place in places)

    def _narrow_in_memory(
        self, group: list[TensorPlan], mixed: MixedPlanner | None
    ) -> dict[str, TensorPlan]:
        """The new plans of these weights, if they can stay narrow at no cost to a request."""
        usages = [self._usages[plan.key] for plan in group]
        if all(usage.only_gathered for usage in usages):
            why = "only gathered from, so it stays narrow in memory"
        elif mixed and all(
            gathers_rows(use) or mixed.takes_narrow(use) for u in usages for use in u.value_uses
        ):
            why = "multiplied narrow"
        else:
            return {}
        if len({plan.storage for plan in group}) > 1 or not self._can_retype(group):
            return {}
        if isinstance(encoding := group[0].encoding, Int8):
            if len(group) > 1 or not self._can_pack(group[0].key, encoding):
                return {}
            group = [replace(group[0], encoding=replace(encoding, packed=True, joined=False))]
        return {p.key: replace(p, memory=p.storage, reason=f"{p.reason}; {why}") for p in group}

    def _can_retype(self, group: list[TensorPlan]) -> bool:
        variables = [v for plan in group for v in self.draft.weights[plan.key].variables]
        flow = self._flow(variables)
        touched = [*flow.places, *(Place(use.body, Ref(use.node.name)) for use in flow.uses)]
        endpoints, swappable = self._pinned
        return (
            flow.exclusive
            and not (self.draft.objects and any(variable.part for variable in variables))
            and not any(body.name in swappable for body, _ in touched)
            and not any(body is self.draft.top and ref in endpoints for body, ref in touched)
        )

    @functools.cached_property
    def _pinned(self) -> tuple[set[Ref], frozenset[str]]:
        return self.draft.endpoints(), swappable_functions(self.draft.program)

    def _can_pack(self, key: str, encoding: Int8) -> bool:
        """Packing changes each variable's shape, so each needs whole rows and a flow of its own."""
        rank = len(encoding.shape)
        return encoding.axes == (1, rank) and all(
            self._flows.of_variable(variable.node).exclusive
            and variable.shape_in(encoding.shape)[1:] == encoding.shape[1:]
            for variable in self.draft.weights[key].variables
        )

    def _dropped(self) -> dict[str, int]:
        checkpoint = self.draft.model.checkpoint
        needed = self.draft.weights.keys() | self.draft.custom_keys
        tensors = checkpoint.tensors.items() if checkpoint else ()
        return {key: tensor.stored_bytes for key, tensor in tensors if key not in needed}

    def _warnings(self) -> Iterator[str]:
        for pattern in self.keep.unused():
            yield f"keep_float32 has {pattern!r}, which matches no weight or op."
