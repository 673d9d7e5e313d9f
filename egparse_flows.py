"""The entry points of the deployments, under a module name that is importable from any directory.

Prefect puts the working directory first on `sys.path`, where a project's own `flows` or `pipelines`
package would shadow egparse's. Prefect stores this module's name in each deployment.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))
from flows.parse_catalog import parse_catalog
from flows.reporting import forward_logs_to_prefect
from flows.retrain_cfpd import retrain_cfpd

del sys.path[0]

forward_logs_to_prefect()

__all__ = ["parse_catalog", "retrain_cfpd"]
