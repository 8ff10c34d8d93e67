"""The optional frameworks: which recipe needs which, and how to get it."""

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


def _from_pip(requirements: str, packages: str, *preload: str) -> Framework:
    how = f"Run: pip install {requirements}"
    return Framework(tuple(packages.split()), how, preload, shares_gpus=False)


_LIGHTNING = _from_pip("lightning", "lightning", "lightning")
_BY_RECIPE = {
    "lightning": _LIGHTNING,
    "fabric": _LIGHTNING,
    "accelerate": _from_pip("'accelerate>=1.14'", "accelerate", "accelerate"),
    "hf_trainer": _from_pip(
        "transformers 'accelerate>=1.14'", "transformers accelerate", "transformers.trainer"
    ),
    "ray_train": _from_pip("'ray[train]'", "ray", "ray.train.torch"),
    "deepspeed": _from_pip("deepspeed ninja", "deepspeed ninja", "deepspeed"),
    "megatron": _from_pip("megatron-core", "megatron-core", "megatron.core"),
    "lora": Framework(("peft",), "Run: pip install peft", ("peft",)),
    "xla": Framework(
        ("torch-xla",), "It needs an older torch, so in a clone run: scripts/xla run", xla=True
    ),
}


def with_model(framework: Framework, module: str) -> Framework:
    """`framework`, and the package that a real model's `module` belongs to."""
    package = module.partition(".")[0]
    how = framework.how if framework.absence() else f"Run: pip install {package}"
    packages, preload = (*framework.packages, package), (*framework.preload, module)
    return replace(framework, packages=packages, how=how, preload=preload)


def of_recipe(name: str) -> Framework:
    return _BY_RECIPE.get(name, Framework())
