"""An optional framework that a page needs, and how to install it."""

import logging
import warnings
from dataclasses import dataclass, replace
from importlib import import_module, metadata


@dataclass(frozen=True)
class Framework:
    packages: tuple[str, ...] = ()
    how: str = ""
    # These modules are imported once, in the process that CPU ranks are forked from. They must not
    # start a thread.
    preload: tuple[str, ...] = ()
    shares_gpus: bool = True  # Whether its ranks can run on fewer GPUs than there are ranks.
    xla: bool = False

    def absence(self) -> str | None:
        """Say what is missing and how to install it. Return None if nothing is missing."""
        missing = [name for name in self.packages if not any(metadata.distributions(name=name))]
        return f"{missing[0]} is not installed. {self.how}" if missing else None

    def import_quietly(self) -> None:
        """Import the framework while hiding the warnings that it prints about the machine."""
        level = logging.root.manager.disable
        logging.disable(logging.WARNING)
        try:
            with warnings.catch_warnings(action="ignore"):
                for name in self.preload:
                    import_module(name)
        finally:
            logging.disable(level)


def from_pip(requirements: str, packages: str, *preload: str) -> Framework:
    """Describe a framework that pip installs. Spaces separate the names in `packages`."""
    how = f"Run: pip install {requirements}"
    return Framework(tuple(packages.split()), how, preload, shares_gpus=False)


def with_model(framework: Framework, module: str) -> Framework:
    """Return `framework` with one more requirement: the package that has a model's `module`."""
    package = module.partition(".")[0]
    how = framework.how if framework.absence() else f"Run: pip install {package}"
    packages, preload = (*framework.packages, package), (*framework.preload, module)
    return replace(framework, packages=packages, how=how, preload=preload)
