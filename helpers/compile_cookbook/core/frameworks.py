"""An optional framework that a page needs, and how to install it."""

import logging
import warnings
from dataclasses import dataclass, replace
from importlib import import_module, metadata


@dataclass(frozen=True)
class Framework:
    packages: tuple[str, ...] = ()
    how: str = ""
    # Imported once, in the process that CPU ranks are forked from. None may start a thread.
    preload: tuple[str, ...] = ()
    shares_gpus: bool = True  # Whether its ranks can run on fewer GPUs than there are ranks.
    xla: bool = False

    def absence(self) -> str | None:
        """What is missing and how to get it, or None if everything is installed."""
        missing = [name for name in self.packages if not any(metadata.distributions(name=name))]
        return f"{missing[0]} is not installed. {self.how}" if missing else None

    def import_quietly(self) -> None:
        """Spare a page the remarks that a framework makes about this machine when imported."""
        level = logging.root.manager.disable
        logging.disable(logging.WARNING)
        try:
            with warnings.catch_warnings(action="ignore"):
                for name in self.preload:
                    import_module(name)
        finally:
            logging.disable(level)


def from_pip(requirements: str, packages: str, *preload: str) -> Framework:
    how = f"Run: pip install {requirements}"
    return Framework(tuple(packages.split()), how, preload, shares_gpus=False)


def with_model(framework: Framework, module: str) -> Framework:
    """`framework`, and the package that a real model's `module` belongs to."""
    package = module.partition(".")[0]
    how = framework.how if framework.absence() else f"Run: pip install {package}"
    packages, preload = (*framework.packages, package), (*framework.preload, module)
    return replace(framework, packages=packages, how=how, preload=preload)
