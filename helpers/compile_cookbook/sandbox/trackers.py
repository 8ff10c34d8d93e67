"""Switching off experiment trackers and telemetry through their own settings.

A script can override each of these in its code. The gateway then still stops what it sends.
"""

import os
from pathlib import Path

_SWITCHES = {
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "offline",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "DO_NOT_TRACK": "1",
    # The Hub's Xet client has a protocol of its own. Without it, a download is a plain GET.
    "HF_HUB_DISABLE_XET": "1",
}


def switched_off(folder: Path) -> dict[str, str]:
    """Environment variables. MLflow has no switch, so it gets `folder` in place of its server."""
    if "://" not in os.environ.get("MLFLOW_TRACKING_URI", "").replace("databricks", "://"):
        return dict(_SWITCHES)
    local = {"MLFLOW_TRACKING_URI": (folder / "mlruns").as_uri(), "MLFLOW_ALLOW_FILE_STORE": "true"}
    return _SWITCHES | local
