"""Whether ranks and heads divide as a tensor-parallel layout needs."""

from .errors import UsageError
from .settings import Settings


def _divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]


def _listed(sizes: list[int]) -> str:
    return ", ".join(map(str, sizes))


def require_fit(settings: Settings, heads: int | None) -> None:
    world, tp = settings.world_size, settings.tp_size
    if heads and heads % tp:
        name = "world_size" if tp == world else "tp_size"
        raise UsageError(
            f"The model's {heads} attention heads cannot be divided among {tp} tensor-parallel "
            f"ranks. Values of {name} that fit: {_listed(_divisors(heads))}."
        )
    if world % tp:
        degrees = [size for size in _divisors(world)[1:] if not heads or heads % size == 0]
        other = f" With world_size={world}, tp_size can be {_listed(degrees)}." if degrees else ""
        raise UsageError(
            f"world_size={world} does not make a mesh with tp_size={tp}. World sizes that fit: "
            f"{_listed([tp * rows for rows in (1, 2, 3, 4)])}, and so on.{other}"
        )
