"""Starting Ray without its requests to cloud metadata addresses.

Even without a dashboard, Ray starts its API server, whose only job is then usage statistics. That
process asks three metadata addresses before it reads RAY_USAGE_STATS_ENABLED. This module can go
once `UsageStatsHead.run` reads the variable first:
https://github.com/ray-project/ray/blob/ray-2.61.0/python/ray/dashboard/modules/usage_stats/usage_stats_head.py
"""

from typing import Any

from ...core import patches
from ...core.system.imports import when_imported


def _patch(node: Any) -> None:
    @patches.around(node.Node, "start_api_server", patches.Layer.ENVIRONMENT)
    def start_api_server(original: Any, self: Any, **options: Any) -> None:
        if options["include_dashboard"]:
            original(self, **options)


def start_api_server_only_for_a_dashboard() -> None:
    when_imported("ray._private.node", _patch)
