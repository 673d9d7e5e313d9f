"""Builds the Prefect deployments and executes their runs, for `egparse serve`.

Prefect is imported inside the functions, because it reads `PREFECT_API_URL` at import and
`serve_deployments` may set that variable.
"""

import asyncio
import os
import signal
import sys
from contextlib import ExitStack, suppress
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, cast

from egmodel.errors import EgparseError
from flows.local_server import run_local_server
from pipelines.parsing.config import ParseConfig
from pipelines.storage import validate_url

if TYPE_CHECKING:
    from prefect import Flow
    from prefect.deployments.runner import RunnerDeployment

ENTRYPOINT_MODULE = "egparse_flows"


def build_deployments(schedule_config: ParseConfig | None, cron: str | None) -> list[RunnerDeployment]:
    """Build the `default` deployment of each flow and, optionally, `parse-catalog/scheduled`.

    Args:
        schedule_config: The parameters of the scheduled runs, or None for no schedule.
        cron: The cron expression of the scheduled runs, in UTC.

    Raises:
        EgparseError: `cron` is not a valid cron expression.
    """
    from prefect.client.schemas.objects import ConcurrencyLimitConfig, ConcurrencyLimitStrategy

    from flows.parse_catalog import parse_catalog
    from flows.retrain_cfpd import retrain_cfpd

    deployments = [_build_deployment(parse_catalog, "default"), _build_deployment(retrain_cfpd, "default")]
    if schedule_config is None:
        return deployments

    # A run that is scheduled while the previous one is still running is cancelled, not queued.
    concurrency_limit = ConcurrencyLimitConfig(
        limit=1, collision_strategy=ConcurrencyLimitStrategy.CANCEL_NEW
    )
    try:
        scheduled_deployment = _build_deployment(
            parse_catalog,
            "scheduled",
            cron=cron,
            parameters=asdict(schedule_config),
            concurrency_limit=concurrency_limit,
        )
    except ValueError:
        raise EgparseError(
            f"--cron {cron!r} is not a cron expression. Give five fields, as in '0 2 * * *'."
        ) from None
    return [*deployments, scheduled_deployment]


def serve_deployments(port: int, schedule_config: ParseConfig | None, cron: str | None) -> None:
    """Register the deployments and execute their runs until SIGINT or SIGTERM.

    Args:
        port: The port of the local Prefect server, which is started unless `PREFECT_API_URL` is set.
        schedule_config: As for `build_deployments`.
        cron: As for `build_deployments`.

    Raises:
        EgparseError: A parameter contains credentials, `cron` is invalid, or the server is unavailable.
    """
    if schedule_config is not None:
        # Prefect stores the parameters and shows them in its UI, so they must not contain credentials.
        for value in asdict(schedule_config).values():
            validate_url(str(value))
    # Flow runs inherit the working directory, so that relative paths resolve. PYTHONSAFEPATH keeps it
    # off their `sys.path`, where a user's `flows` package would shadow this one.
    os.environ["PYTHONSAFEPATH"] = "1"
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with ExitStack() as stack:
        if not os.environ.get("PREFECT_API_URL"):
            stack.enter_context(run_local_server(port))
            # A run starts at the runner's next poll, and polling a local server is cheap.
            os.environ.setdefault("PREFECT_RUNNER_POLL_FREQUENCY", "1")
        api_url = os.environ["PREFECT_API_URL"]
        _validate_api_connection(api_url)
        _start_runner(build_deployments(schedule_config, cron), api_url)


def _build_deployment(flow: Flow[..., Any], name: str, **options: Any) -> RunnerDeployment:
    """Build a deployment that loads `flow` from `ENTRYPOINT_MODULE`."""
    from prefect.types.entrypoint import EntrypointType

    deployment = cast(
        "RunnerDeployment", flow.to_deployment(name, entrypoint_type=EntrypointType.MODULE_PATH, **options)
    )
    deployment.entrypoint = f"{ENTRYPOINT_MODULE}.{flow.fn.__name__}"
    return deployment


def _validate_api_connection(api_url: str) -> None:
    from prefect import get_client

    with get_client(sync_client=True) as client:
        error = client.api_healthcheck()
    if error:
        raise EgparseError(
            f"Cannot reach a Prefect server at {api_url} ({error}). Start it, or unset PREFECT_API_URL."
        )


def _start_runner(deployments: list[RunnerDeployment], api_url: str) -> None:
    """Register `deployments`, print usage instructions, and block while the runner polls for runs."""
    from prefect.runner import Runner

    runner = Runner(pause_on_shutdown=True)
    for deployment in deployments:
        runner.add_deployment(deployment)
    deployment_names = ", ".join(deployment.full_name for deployment in deployments)
    print(
        f"Serving {deployment_names}. In another terminal:\n\n"
        f"  export PREFECT_API_URL={api_url}\n"
        "  prefect deployment run parse-catalog/default -p source=IMAGES -p output=TABLES --watch\n\n"
        f"The Prefect UI is at {api_url.removesuffix('/api')}. Ctrl-C stops serving.",
        flush=True,
    )
    with suppress(KeyboardInterrupt):
        asyncio.run(runner.start())
