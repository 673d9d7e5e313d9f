"""`egparse serve` with its local Prefect server, controlled through Prefect's CLI and REST API."""

import json
import os
import signal
import threading
import urllib.request
from pathlib import Path

import pytest

from pipelines.datasets.splits import get_hash_split
from pipelines.registry.store import ModelRegistry
from pipelines.storage import resolve_path
from pipelines.tables.state import TableState
from tests.fixtures.datasets import make_cfpd_zip, write_images
from tests.fixtures.processes import find_processes, run_command, run_egparse_serve, wait_until
from tests.fixtures.tables import read_table

OPENER_WITHOUT_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))
pytestmark = pytest.mark.xdist_group("prefect_server")


class PrefectServer:
    """A client of the Prefect server that `egparse serve` started in `directory`."""

    def __init__(self, directory, log_file, environment):
        self.directory = directory
        self.log_file = log_file
        self.environment = environment
        self.api_url = environment["PREFECT_API_URL"]
        # One token serves all requests. Creating one is a write, which can make SQLite fail the server's
        # open transactions.
        token = json.load(OPENER_WITHOUT_PROXY.open(f"{self.api_url}/csrf-token?client=test"))["token"]
        self.headers = {
            "Content-Type": "application/json",
            "Prefect-Csrf-Client": "test",
            "Prefect-Csrf-Token": token,
        }

    def post_api(self, path, body=None):
        request = urllib.request.Request(
            f"{self.api_url}/{path}", json.dumps(body or {}).encode(), self.headers
        )
        return json.load(OPENER_WITHOUT_PROXY.open(request))

    def run_prefect(self, *arguments, variables=None, cwd=None):
        environment = self.environment | (variables or {})
        return run_command("prefect", "--no-prompt", *arguments, env=environment, cwd=cwd).stdout

    def run_deployment(self, name, *, watch=True, **parameters):
        options = ["--watch", "--watch-interval", 1] if watch else []
        for key, value in parameters.items():
            options += ["-p", f"{key}={value}"]
        return self.run_prefect("deployment", "run", name, *options)


def find_session_processes(session_id):
    return find_processes(lambda process: os.getsid(process.pid) == session_id)


@pytest.fixture(scope="module")
def prefect_server(tmp_path_factory, small_model):
    """A server whose schedule has one parsed image and one new image in its source."""
    directory = tmp_path_factory.mktemp("serve")
    # Packages in the working directory must not shadow egparse's.
    for package in ("flows", "pipelines"):
        (resolve_path(directory) / package / "__init__.py").write(b"raise SystemExit('the wrong package')")
    write_images(directory / "images", [0])
    run_command("egparse", "parse", "images", "tables", "--model", small_model, cwd=directory)
    write_images(directory / "images", [1])

    schedule_options = ["--source", "images", "--output", "tables", "--cron", "* * * * *"]
    with run_egparse_serve(directory, *schedule_options) as (process, log_file, environment):
        server = PrefectServer(directory, log_file, environment)
        # The deployments are registered before the command prints "Serving".
        assert len(server.post_api("deployments/filter")) == 3
        yield server
        process.send_signal(signal.SIGTERM)
        wait_until(lambda: not find_session_processes(process.pid), timeout=90)
    assert "nanobind" not in log_file.read_text()


def test_parse_deployment_parses_catalog_on_s3(prefect_server, s3):
    bucket = s3.create_bucket()
    source = write_images(f"{bucket}/images", range(3), (400, 600))
    (resolve_path(source) / "broken.jpg").write(b"<html>")
    output = f"{bucket}/tables"

    assert "Completed" in prefect_server.run_deployment("parse-catalog/default", source=source, output=output)
    assert read_table(output, "images").status.tolist() == ["ok", "ok", "ok", "failed"]
    items = read_table(output, "items")
    assert "dress" in items[items.image_id == "000.jpg"].label.tolist()

    run_filter = {"flow_runs": {"id": {"any_": [items.run_id[0]]}}}
    artifacts = prefect_server.post_api("artifacts/filter", run_filter)
    data_by_type = {artifact["type"]: artifact["data"] for artifact in artifacts}
    assert data_by_type["progress"] == 100
    assert "Parsed 3 images" in data_by_type["markdown"]

    def get_task_names():
        task_runs = prefect_server.post_api("task_runs/filter", run_filter)
        return sorted(task_run["name"].rpartition("-")[0] for task_run in task_runs)

    expected_task_names = ["check-failures", "copy-checkpoint", "finalize-run", "parse-images", "plan"]
    wait_until(lambda: get_task_names() == expected_task_names)

    event_filter = {
        "filter": {"event": {"prefix": ["egparse."]}, "resource": {"id": [f"egparse.tables.{output}"]}}
    }
    wait_until(lambda: prefect_server.post_api("events/filter", event_filter)["events"])
    (event,) = prefect_server.post_api("events/filter", event_filter)["events"]
    assert event["event"] == "egparse.parse.succeeded"
    for run_row in (event["payload"], read_table(output, "runs").iloc[0]):
        assert (run_row["run_id"], run_row["parsed_count"], run_row["failed_count"]) == (
            items.run_id[0],
            3,
            1,
        )

    logs_and_api_text = prefect_server.log_file.read_text() + json.dumps(data_by_type)
    assert os.environ["AWS_SECRET_ACCESS_KEY"] not in logs_and_api_text


def test_scheduled_run_parses_new_image(prefect_server):
    wait_until(lambda: len(read_table(prefect_server.directory / "tables", "images")) == 2)
    name_filter = {"deployments": {"name": {"any_": ["scheduled"]}}}
    (deployment,) = prefect_server.post_api("deployments/filter", name_filter)
    assert deployment["global_concurrency_limit"]["limit"] == 1
    assert deployment["concurrency_options"]["collision_strategy"] == "CANCEL_NEW"
    schedule_id = deployment["schedules"][0]["id"]
    prefect_server.run_prefect("deployment", "schedule", "pause", "parse-catalog/scheduled", schedule_id)


def test_deployment_parameters_have_types_and_descriptions(prefect_server):
    for deployment in prefect_server.post_api("deployments/filter"):
        properties = deployment["parameter_openapi_schema"]["properties"]
        assert all(schema.get("description") for schema in properties.values())
        assert properties["device"]["enum"] == ["auto", "cpu", "cuda"]


def test_server_rejects_cross_origin_requests(prefect_server):
    api_url = prefect_server.api_url
    read_request = urllib.request.Request(f"{api_url}/health", headers={"Origin": "http://other.invalid"})
    assert "access-control-allow-origin" not in OPENER_WITHOUT_PROXY.open(read_request).headers

    write_request = urllib.request.Request(
        f"{api_url}/flows/", b'{"name": "x"}', {"Content-Type": "text/plain"}
    )
    with pytest.raises(urllib.error.HTTPError, match="403"):
        OPENER_WITHOUT_PROXY.open(write_request)


def test_cancellation_stops_the_job_and_releases_lease(prefect_server, s3, tmp_path, request):
    source = write_images(f"{s3.create_bucket()}/in", [0])
    output = resolve_path(tmp_path / "out")
    test_finished = threading.Event()
    request.addfinalizer(test_finished.set)

    def block_image_requests(method, path):
        """Keep the run from finishing before it is cancelled."""
        if path.endswith(".jpg"):
            test_finished.wait()

    def is_driver(process):
        return output.url in " ".join(process.cmdline()) and os.getsid(process.pid) == process.pid

    s3.request_hook = block_image_requests
    prefect_server.run_deployment("parse-catalog/default", watch=False, source=source, output=output.url)
    (driver,) = wait_until(lambda: find_processes(is_driver))
    run_id = TableState.read(output).owner.run_id
    run_filter = {"flow_runs": {"id": {"any_": [run_id]}}}

    prefect_server.post_api(f"flow_runs/{run_id}/set_state", {"state": {"type": "CANCELLING"}})
    wait_until(
        lambda: prefect_server.post_api("flow_runs/filter", run_filter)[0]["state_type"] == "CANCELLED"
    )
    wait_until(lambda: not find_session_processes(driver.pid), timeout=60)
    wait_until(lambda: TableState.read(output).owner is None, timeout=60)
    assert read_table(output, "runs").outcome.tolist() == ["interrupted"]


def test_retrain_deployment_trains_on_cfpd_zip_on_s3(prefect_server, s3, small_model):
    bucket = s3.create_bucket()
    image_ids = [
        next(image_id for image_id in range(1, 999) if get_hash_split(str(image_id)) == split)
        for split in ("train", "val", "test")
    ]
    (resolve_path(bucket) / "cfpd.zip").write(make_cfpd_zip(image_ids)[0])

    stdout = prefect_server.run_deployment(
        "retrain-cfpd/default",
        dataset=f"{bucket}/cfpd.zip",
        registry=f"{bucket}/registry",
        init=small_model,
        max_steps=1,
    )
    assert "Completed" in stdout
    registry = ModelRegistry(f"{bucket}/registry")
    assert registry.list_versions() == ["v1"]
    assert registry.get_current_version() == "bundled"
    assert (registry.root / "versions/v1").list_files() == [
        "card.md",
        "curves.csv",
        "curves.svg",
        "model.safetensors",
        "per_class.csv",
    ]
    key_filter = {"artifacts": {"key": {"any_": ["training-summary"]}}}
    (summary,) = prefect_server.post_api("artifacts/filter", key_filter)
    assert "Not promoted over bundled: it is worse" in summary["data"]


def test_prefect_yaml_deployment_runs_on_process_worker(prefect_server, tmp_path):
    # The deployments are renamed, because `egparse serve` would execute the runs of its own names.
    prefect_yaml = (Path(__file__).parents[2] / "prefect.yaml").read_text()
    (tmp_path / "prefect.yaml").write_text(prefect_yaml.replace("- name: ", "- name: pool-"))
    (tmp_path / "in").mkdir()
    variables = {"EGPARSE_SOURCE": str(tmp_path / "in"), "EGPARSE_OUTPUT": str(tmp_path / "out")}

    prefect_server.run_prefect("work-pool", "create", "egparse", "--type", "process")
    prefect_server.run_prefect("deploy", "--all", cwd=tmp_path, variables=variables)
    prefect_server.run_deployment("parse-catalog/pool-scheduled", watch=False)
    prefect_server.run_prefect("worker", "start", "--pool", "egparse", "--run-once", cwd=tmp_path)
    assert read_table(tmp_path / "out", "images").empty
