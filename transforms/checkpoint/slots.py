"""What optimizer slots have in common, whichever library made them."""

from collections.abc import Collection, Sequence

FIRST_MOMENT, SECOND_MOMENT, LARGEST_SECOND_MOMENT, ACCUMULATOR = "m", "v", "vhat", "accumulator"
_RMS_MOMENTUM = "rms_momentum"

_SPELLINGS = {
    FIRST_MOMENT: ("_momentums", "Adam", "first_moments"),
    SECOND_MOMENT: ("velocities", "velocity", "Adam_1", "rms", "RMSProp", "u", "second_moments"),
    LARGEST_SECOND_MOMENT: ("velocity_hats", "velocity_hat"),
    ACCUMULATOR: ("accumulators", "Adagrad"),
    # SGD adds its momentum to the weight, and RMSprop subtracts its own. TF1's `Momentum` sums
    # gradients, not steps, so it is neither.
    "momentum": ("momentums",),
    _RMS_MOMENTUM: ("RMSProp_1",),
    "mg": ("average_gradients",),
    "accum_grad": ("accumulated_grads",),
    "accum_var": ("accumulated_delta_vars",),
    "linear": ("linears",),
}
_COMMON = {spelling: name for name, spellings in _SPELLINGS.items() for spelling in spellings}


def slot_name(spelling: str, others: Collection[str]) -> str:
    """One name for what Keras 3, Keras 2, legacy and TF1 optimizers each spell their own way.

    `others` are the optimizer's other spellings, which tell RMSprop from SGD and Adam.
    """
    if spelling in ("momentum", "_momentums") and {"rms", "_average_gradients"} & set(others):
        return _RMS_MOMENTUM
    bare = spelling.lstrip("_")
    return _COMMON.get(spelling) or _COMMON.get(bare, bare)


def slot_axis(name: str, shape: Sequence[int], weight: Sequence[int], axis: int) -> int | None:
    """Where a weight's `axis` lies in its slot; None if the slot has no such axis."""
    if tuple(shape) == tuple(weight):
        return axis
    # Adafactor keeps means over the last axis (r) and over the one before it (c).
    summed = {"r": len(weight) - 1, "c": len(weight) - 2}.get(name)
    if summed is None or len(shape) != len(weight) - 1 or not shape or axis == summed:
        return None
    return axis - (axis > summed)
