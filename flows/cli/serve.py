"""The `serve` command."""

from typing import Annotated

from cyclopts import Parameter

from egmodel.errors import EgparseError
from pipelines.parsing.config import ParseConfig


def run_serve(
    *,
    port: int = 4200,
    cron: str | None = None,
    schedule_config: Annotated[ParseConfig | None, Parameter(name="*")] = None,
) -> None:
    """Serve the Prefect deployments. With --source, --output and --cron, also schedule parse runs.

    Args:
        port: The port of the local Prefect server, which is started unless PREFECT_API_URL is set.
        cron: The schedule as a cron expression in UTC; '0 2 * * *' is every day at 02:00.
    """
    from flows.deployments import serve_deployments

    if (cron is None) != (schedule_config is None):
        raise EgparseError("A schedule needs all of --source, --output and --cron.")
    serve_deployments(port, schedule_config, cron)
