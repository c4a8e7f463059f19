"""Plans `mixed_int8` from what calibration saw. Nothing is changed or written here."""

import collections
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from export_pipeline.transforms.checkpoint.int8_kernel import Int8Kernel
from export_pipeline.transforms.precision.int8.calibration import Seen
from export_pipeline.transforms.precision.int8.grids import (
    Reader,
    Tensor,
    fit_grids,
    row_grid,
    squares_of,
)
from export_pipeline.transforms.precision.int8.layers import Found
from export_pipeline.transforms.precision.int8.plan import GELUS, Grid, Layer, LayerPlan, Site
from export_pipeline.transforms.precision.plan import OpPlan, Plan
from export_pipeline.transforms.precision.planner import PrecisionPlanner
from export_pipeline.transforms.precision.upgrades import Option, Upgrade, best_of
from export_pipeline.transforms.traversal import tied_groups

PRECISION = "mixed_int8"
FIXED, BY_ROW, FLOAT = "fixed scales", "run-time scales", "float32"

# Time is reckoned in float32 multiply-adds and never measured, so that every host plans alike.
_INT8_TIME = 1 / 3
_ROW_SCALING_TIME = 48
"""For each value that goes in or comes out."""
_LEAST_UNSEEN = 2**16
"""A loop feeds few rows at a time, so only a large weight repays the ops around it."""
_UNSEEN_ERROR = 0.01
_SMALL_SHARE = 0.002
"""Another weight with less than this share of all values may as well be float16."""


def watched(found: Found) -> dict[Site, int]:
    """The tensors that calibration must see, each with its number of channels."""
    sites = {site: layer.channels for layer in found.layers for site in (layer.x, layer.origin)}
    for layer in found.layers:
        if layer.summand_origin:
            sites |= dict.fromkeys((layer.summand_origin, layer.result), len(layer.bias))
    return sites


class Int8Planner:
    """Layers that share a weight are planned as one, under its key.

    Attributes:
        options: for each key, from the fastest to float32. In an `Option`, time stands for bytes.
    """

    def __init__(self, planner: PrecisionPlanner, found: Found, seen: Mapping[Site, Seen]) -> None:
        self._planner, self._found, self._seen = planner, found, seen
        self._by_key: dict[str, list[Layer]] = collections.defaultdict(list)
        for layer in found.layers:
            self._by_key[layer.key].append(layer)
        self._makers = {layer.result: layer for layer in found.layers}
        self._readers = {
            key: Reader(self._encoding(key).fold(planner.draft.read(key)), first.is_depthwise)
            for key, (first, *_) in self._by_key.items()
        }
        self._grids: dict[Site, Grid] = {}
        self._errors: dict[Layer, tuple[float, float]] = {}
        """With fixed scales, and with run-time ones."""
        for group in tied_groups(self._ties()):
            self._fit(group)
        self._limited: dict[str, str] = {}
        """Why a key cannot have fixed scales."""
        self.options = {key: list(self._options(key)) for key in self._by_key}
        self._rounded = functools.cache(self._round)

    def plan(self, upgrades: Sequence[Upgrade] = (), storage: str = "int8") -> Plan:
        """`storage` is for the large weights that no int8 kernel takes, such as tables."""
        chosen = {key: options[0] for key, options in self.options.items()} | best_of(upgrades)
        layers = list(self._layer_plans({key: option.storage for key, option in chosen.items()}))
        weights = self._planner.draft.weights
        least = _SMALL_SHARE * sum(weight.tensor.size for weight in weights.values())
        choices = {
            key: (storage, f"{PRECISION} asked" if storage == "int8" else "int8 failed the gate")
            if weight.tensor.size >= least
            else ("float16", "too small for int8 to save much")
            for key, weight in weights.items()
        }
        choices |= {upgrade.key: ("float16", "int8 failed the gate") for upgrade in upgrades}
        plan = self._planner.plan(PRECISION, choices)
        kernels = {one.layer.key: self._encoding(one.layer.key, one.takes) for one in layers}
        tensors = [
            replace(t, memory="int8", encoding=kernels[t.key], reason="multiplied in int8")
            if t.key in kernels
            else t
            for t in plan.tensors
        ]
        giving = {one.layer for one in layers if one.gives}
        ops = [
            self._op_plan(layer, chosen[layer.key], layer in giving) for layer in self._found.layers
        ]
        return replace(plan, tensors=tensors, ops=[*ops, *self._found.left], layers=layers)

    def _ties(self) -> Iterator[tuple[Site, Site]]:
        """Tensors that meet one weight, or that a kernel adds, must have the same levels."""
        for layer in self._found.layers:
            yield layer.origin, self._by_key[layer.key][0].origin
            if layer.summand_origin:
                yield layer.result, layer.summand_origin

    def _fit(self, group: list[Site]) -> None:
        seen = [self._seen.get(site) for site in group]
        if not all(one and np.isfinite([one.low, one.high, one.mean]).all() for one in seen):
            return
        reading = [layer for layer in self._found.layers if layer.origin in group]
        makers = [self._makers[site] for site in group if site in self._makers]
        if not reading:  # Only sums, which are then left to float32.
            return
        tensors = {}
        for site in group:
            readers = [self._readers[layer.key] for layer in reading if layer.origin == site]
            is_capped = site in self._makers and self._makers[site].activation == "Relu6"
            tensors[site] = Tensor(self._seen[site], readers, 6 if is_capped else None)
        self._grids |= fit_grids(tensors, any(maker.activation not in GELUS for maker in makers))
        for layer in reading:
            tensor, grid = tensors[layer.origin], self._grids[layer.origin]
            error = functools.partial(self._readers[layer.key].error, tensor, grid.levels)
            fixed = error(squares_of(tensor.seen, grid))
            by_row = error(tensor.squares_by_row(self._row_grid(layer)))
            self._errors[layer] = math.sqrt(fixed), math.sqrt(by_row)

    def _options(self, key: str) -> Iterator[Option]:
        layers, (window, inputs, outputs) = self._by_key[key], self._by_key[key][0].folded
        rows = sum(self._seen[one.x].rows if one.x in self._seen else 1 for one in layers)
        wide = rows * window * inputs * outputs
        fixed_time = round(wide * _INT8_TIME)
        row_time = fixed_time + rows * (inputs + outputs) * _ROW_SCALING_TIME
        rows_pay = layers[0].op == "MatMul" and row_time < wide
        if any(layer.origin not in self._seen for layer in layers):
            self._limited[key] = "calibration cannot see into a loop or a branch, or had no sample"
            if rows_pay and inputs * outputs >= _LEAST_UNSEEN:
                yield Option(BY_ROW, row_time, _UNSEEN_ERROR)
        elif any(layer not in self._errors for layer in layers):
            self._limited[key] = "its input holds NaN or infinity"
        elif any(self._grids[layer.origin].zero and not layer.can_pad for layer in layers):
            self._limited[key] = "its input is signed, and its padding depends on the request"
        else:
            fixed, by_row = np.max([self._errors[layer] for layer in layers], axis=0).tolist()
            yield Option(FIXED, fixed_time, fixed)
            if rows_pay and by_row < 0.8 * fixed:
                yield Option(BY_ROW, row_time, by_row)
        yield Option(FLOAT, wide, 0)

    def _layer_plans(self, modes: Mapping[str, str]) -> Iterator[LayerPlan]:
        giving = self._giving_bytes(modes)
        for layer in (layer for layer in self._found.layers if modes[layer.key] != FLOAT):
            by_row = modes[layer.key] == BY_ROW
            takes = self._row_grid(layer) if by_row else self._grids[layer.origin]
            scales, sums, drifts = self._rounded(layer.key)
            gains = scales * (takes.steps if layer.is_depthwise else takes.unit)
            offsets = (0 if by_row else drifts[layer]) - takes.zero * sums * gains
            plan = LayerPlan(layer, takes, by_row, gains, offsets)
            if layer in giving:
                adds = self._grids[layer.summand_origin] if layer.summand_origin else None
                plan = replace(plan, gives=self._grids[layer.result], adds=adds)
            yield plan

    def _giving_bytes(self, modes: Mapping[str, str]) -> set[Layer]:
        """The layers whose results stay int8: all that is read in int8 alone, and residual sums."""
        layers, able = self._found.layers, set()
        spared = {layer.origin for layer in layers if modes[layer.key] != FIXED}
        for layer in layers:
            grid = self._grids.get(layer.result)
            if (
                grid
                and modes[layer.key] == FIXED
                and layer.result not in spared
                and not (layer.activation in GELUS and grid.levels.any())
                and (not layer.summand_origin or self._makers[layer.summand_origin] in able)
            ):
                able.add(layer)
        added = {layer.summand_origin for layer in able}
        as_floats = {layer.summand_origin for layer in layers if layer not in able}
        as_floats |= self._found.read_otherwise
        return {a for a in able if a.summand or a.result in added or a.result not in as_floats}

    def _row_grid(self, layer: Layer) -> Grid:
        grid, seen = self._grids.get(layer.origin), self._seen.get(layer.origin)
        levels = grid.levels if grid else np.zeros(layer.channels, int)
        return row_grid(levels, is_signed=not seen or bool(seen.low.any()))

    def _encoding(self, key: str, takes: Grid | None = None) -> Int8Kernel:
        layer, shape = self._by_key[key][0], self._planner.draft.weights[key].tensor.shape
        is_even = not takes or layer.is_depthwise or not takes.levels.any()
        levels = () if is_even or not takes else tuple(takes.levels.tolist())
        return Int8Kernel(shape, layer.folded, layer.transposed, levels)

    def _round(self, key: str) -> tuple[np.ndarray, np.ndarray, dict[Layer, np.ndarray]]:
        """For each output: its scale, its weights' sum, and in each layer the mean that is lost."""
        layers, values = self._by_key[key], self._planner.draft.read(key).reshape(-1)
        encoding = self._encoding(key, self._row_grid(layers[0]))
        ((whole, scales),) = encoding.encode([values])
        lost = encoding.fold(values - next(encoding.decode([whole], [scales]))).sum(axis=0)
        means = {layer: self._seen[layer.x].mean for layer in layers if layer.x in self._seen}
        drifts = {k: mean * lost[0] if k.is_depthwise else mean @ lost for k, mean in means.items()}
        return scales, encoding.fold(whole).sum(axis=(0, 1), dtype=np.int64), drifts

    def _op_plan(self, layer: Layer, chosen: Option, gives_bytes: bool) -> OpPlan:
        fastest, reason = self.options[layer.key][0], chosen.storage
        if chosen != fastest:
            reason += (
                f": the gate needed a wider layer, and {fastest.storage} would put about "
                f"{fastest.error:.1%} of error into this one's output"
            )
        elif layer.key in self._limited:
            reason += f": {self._limited[layer.key]}"
        else:
            reason += f": the fastest, at about {chosen.error:.1%} of error in its output"
        reason += "; its result stays int8" * gives_bytes
        site = layer.product
        return OpPlan(site.function, site.ref.node, layer.op, chosen.storage != FLOAT, reason)
