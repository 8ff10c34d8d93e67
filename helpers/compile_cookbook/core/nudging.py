"""Which weights count as starting at zero, and how large they are made when they are nudged."""

import math

_LARGEST_FIRST_UPDATE = 3e-3  # A weight that is no larger than this may have started at zero.


def usual_size(shape: tuple[int, ...]) -> float:
    """Return about the size that torch's own initialisation gives a layer of this shape."""
    return 0.5 / math.sqrt(max(1, math.prod(shape[1:])))


def is_near_zero(name: str, shape: tuple[int, ...], size: float) -> bool:
    """A bias never counts, because it multiplies no other parameter's gradient."""
    return not name.endswith("bias") and size < max(0.2 * usual_size(shape), _LARGEST_FIRST_UPDATE)
