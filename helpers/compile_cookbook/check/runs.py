"""The runs of one check."""

from abc import ABC, abstractmethod
from pathlib import Path

from ..core.recording import Recording
from ..core.spec import RunSpec, StorePlace
from ..core.store import Store
from ..core.system.files import safe_stem


class Runs(ABC):
    """Each specification is launched once. A subclass knows how to launch a recipe or a script."""

    def __init__(self, scratch: Path) -> None:
        self.scratch = scratch
        self._made: dict[RunSpec, tuple[Store, Recording]] = {}

    def __len__(self) -> int:
        return len(self._made)

    def get(self, spec: RunSpec) -> Recording:
        if spec not in self._made:
            followed = None
            if spec.follows:
                self.get(spec.follows)
                followed = self._made[spec.follows][0]
            store = Store(self.scratch, self._name(spec))
            self._made[spec] = store, self._launch(spec, store, followed)
        return self._made[spec][1]

    def store(self, spec: RunSpec) -> StorePlace:
        """Return where the run's records are, for a change that makes another run read them."""
        self.get(spec)
        store = self._made[spec][0]
        return StorePlace(store.scratch, store.name)

    def logs(self, first: int = 0) -> dict[str, str]:
        """What each rank printed, in all runs but the `first` ones."""
        recordings = [recording for _, recording in self._made.values()][first:]
        return {name: log for recording in recordings for name, log in recording.logs.items()}

    def _name(self, spec: RunSpec) -> str:
        return f"run{len(self) + 1}-{safe_stem(spec.label.replace(',', '').replace(' ', '-'))}"

    @abstractmethod
    def _launch(self, spec: RunSpec, store: Store, followed: Store | None) -> Recording:
        """The ranks write to `store`, and read the run that they follow from `followed`."""
