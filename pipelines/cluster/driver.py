"""The entry point of a job's driver: `python -m pipelines.cluster.driver MODULE CONFIG_URL [--mode MODE]`.

The driver is a separate process because Ray replaces the signal handlers and logging configuration.
"""

import argparse
import importlib
import logging
import os
import secrets
import shutil
import sys
import threading
from pathlib import Path
from typing import Literal, get_args

from egmodel.errors import EgparseError
from pipelines.cluster.base import ERROR_PREFIX, WARNING_PREFIX
from pipelines.cluster.local_job import kill_session
from pipelines.storage import resolve_path

DriverMode = Literal["cluster", "local", "subprocess"]


def start_local_cluster(temporary_directory: Path) -> None:
    """Start a single-node Ray cluster without a dashboard, and connect to it.

    Args:
        temporary_directory: An existing directory for Ray's sockets and logs.
    """
    os.environ["RAY_AUTH_MODE"] = "token"
    os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    import ray  # reads the authentication variables

    # A head node queries the cloud metadata service unless $HOME has this file. HOME is therefore
    # overridden while the cluster starts, and restored for the workers and this process.
    (temporary_directory / "ray_bootstrap_config.yaml").write_text("{}")
    home_directory = os.path.expanduser("~")
    os.environ["HOME"] = str(temporary_directory)
    try:
        ray.init(
            address="local",
            include_dashboard=False,
            runtime_env={"env_vars": {"HOME": home_directory}},
            _temp_dir=str(temporary_directory),
        )
    finally:
        os.environ["HOME"] = home_directory


def connect_to_cluster(config_url: str) -> None:
    """Connect to the cluster that runs this driver, whose node must be able to read `config_url`."""
    import ray

    from pipelines.cluster.resources import validate_paths_exist

    validate_paths_exist(config_url)
    ray.init()


def forward_warnings() -> None:
    """Print egparse's warnings with `WARNING_PREFIX`, so that the coordinator shows them to the user."""
    handler = logging.StreamHandler(sys.stdout)
    handler.setLevel(logging.WARNING)
    handler.setFormatter(logging.Formatter(f"{WARNING_PREFIX} %(message)s"))
    for package_name in ("egmodel", "pipelines"):
        package_logger = logging.getLogger(package_name)
        package_logger.addHandler(handler)
        package_logger.propagate = False


def run_driver(module: str, config_url: str, mode: DriverMode) -> int:
    """Connect to Ray if `mode` needs it, and call `module.main`. An error is printed with `ERROR_PREFIX`.

    Args:
        module: The importable name of the job's module.
        config_url: The path or URL of the job's configuration file.
        mode: "cluster" connects to the cluster that runs the driver, "local" starts a cluster, and
            "subprocess" uses none. The last two delete the working directory if the parent process exits.

    Returns:
        The exit code: 0 after success, and 1 after an `EgparseError`. Other exceptions propagate.
    """
    if mode != "cluster":
        threading.Thread(target=_exit_on_parent_exit, args=(Path.cwd(),), daemon=True).start()
    forward_warnings()
    try:
        if mode == "cluster":
            connect_to_cluster(config_url)
        elif mode == "local":
            start_local_cluster(Path.cwd())
        job_module = importlib.import_module(module)
        job_module.main(resolve_path(config_url))
    except EgparseError as error:
        single_line_message = " ".join(str(error).split())
        print(ERROR_PREFIX, single_line_message, flush=True)
        return 1
    except Exception as error:
        print(ERROR_PREFIX, f"The job failed: {describe_root_cause(error)}", flush=True)
        raise
    return 0


def describe_root_cause(error: BaseException) -> str:
    """Return the last line of the first exception in `error`'s chain.

    The message of a Ray error is the worker's traceback, in which Ray's own wrappers follow the cause.
    """
    first_exception_text = str(error).partition("The above exception was the direct cause")[0]
    return first_exception_text.strip().rpartition("\n")[2] or repr(error)


def _exit_on_parent_exit(temporary_directory: Path) -> None:
    """Block until the parent closes the standard input pipe, then remove the local cluster."""
    os.read(sys.stdin.fileno(), 1)
    shutil.rmtree(temporary_directory, ignore_errors=True)
    kill_session(os.getpid())  # this process is the session leader
    os._exit(1)


def main() -> None:
    """Run the job that the command line names, and exit the process."""
    argument_parser = argparse.ArgumentParser(description=__doc__)
    argument_parser.add_argument("module")
    argument_parser.add_argument("config_url")
    argument_parser.add_argument("--mode", choices=get_args(DriverMode), default="cluster")
    arguments = argument_parser.parse_args()
    exit_code = run_driver(arguments.module, arguments.config_url, arguments.mode)
    sys.stdout.flush()
    # Skips Ray's slow exit hooks. The cluster releases the resources of a driver that has exited.
    os._exit(exit_code)


if __name__ == "__main__":
    main()
