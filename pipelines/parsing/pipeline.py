"""The steps of a parse run, which the CLI and the Prefect flow both call.

The steps run in the coordinator process, which holds the lease and is the only writer of the tables.
The Ray job only writes staging files. The order is:

1. `prepare_run`
2. `acquire_write_lease`, around the remaining steps
3. `plan_run`, then `planner.validate_plan`
4. `execute_plan`, which is `copy_checkpoint`, `parse_images` and `finalize_run`
"""

import logging
import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from egmodel.checkpoint import Checkpoint
from egmodel.errors import EgparseError
from pipelines.cluster.base import Job
from pipelines.cluster.job_client import submit_job, validate_ray_address
from pipelines.parsing.collector import ResultCollector
from pipelines.parsing.config import ParseConfig
from pipelines.parsing.job_config import ParseJobConfig
from pipelines.parsing.listing import list_source_images
from pipelines.parsing.model_selection import find_newer_bundled_model, load_default_checkpoint
from pipelines.parsing.planner import PLANNING_COLUMNS, Plan, RunPlan, build_plan
from pipelines.parsing.reuse import write_reuse_index
from pipelines.parsing.run_history import RunRecorder
from pipelines.parsing.summary import RunSummary
from pipelines.products.vocabulary import load_vocabulary
from pipelines.progress import ProgressReporter
from pipelines.registry.store import load_model
from pipelines.storage import StorageError, StoragePath, resolve_path
from pipelines.storage.arrow_ipc import serialize_table
from pipelines.storage.lease import Lease
from pipelines.tables.paths import get_model_path
from pipelines.tables.products import ShardedFeed, update_product_shards, update_products
from pipelines.tables.reader import iter_image_batches, list_paired_shards
from pipelines.tables.schema import TABLE_SCHEMAS
from pipelines.tables.shards import build_removals, list_shards
from pipelines.tables.state import TableState
from pipelines.tables.writer import TableWriter
from pipelines.tabular.files import is_table_file

logger = logging.getLogger(__name__)

JOB_MODULE = "pipelines.parsing.ray_job"
SUBPROCESS_JOB_MODULE = "pipelines.parsing.subprocess_job"
# Up to this many images, starting a local Ray cluster takes longer than its parallelism saves.
MAX_SUBPROCESS_IMAGE_COUNT = 200
# Each poll is a storage request, so the short interval applies only to the last FINAL_IMAGE_COUNT images.
POLL_INTERVAL_SECONDS = 1
FINAL_POLL_INTERVAL_SECONDS = 0.2
FINAL_IMAGE_COUNT = 128
# Results are committed when either limit is exceeded.
COMMIT_INTERVAL_SECONDS = 15
MAX_UNCOMMITTED_IMAGES = 8000


@dataclass(frozen=True, kw_only=True)
class RunContext:
    """The validated inputs of one run.

    Attributes:
        config: The user's options.
        run_id: Identifies the run in the lease and in the `run_id` column.
        source: The source directory or manifest, by its canonical URL.
        output: The directory of the tables.
        requested_checkpoint: The checkpoint that `config.model` names, or None if it names none.
        recorder: Collects the run's row of the `runs` table.
    """

    config: ParseConfig
    run_id: str
    source: StoragePath
    output: StoragePath
    requested_checkpoint: Checkpoint | None
    recorder: RunRecorder


def prepare_run(config: ParseConfig, run_id: str | None = None) -> RunContext:
    """Validate the inputs of a run without writing anything.

    Args:
        config: The user's options.
        run_id: The id of the run. Defaults to a random id.

    Returns:
        The context that the other steps take.

    Raises:
        EgparseError: The source, the model or the Ray address is invalid, or a table directory contains
            a file that egparse did not write.
    """
    source = resolve_path(resolve_path(config.source).get_canonical_url())
    output = resolve_path(config.output)
    run_id = run_id or uuid.uuid4().hex
    recorder = RunRecorder(config, run_id, source.url)
    validate_ray_address(config.ray_address)
    if source.url == output.get_canonical_url():
        raise EgparseError(f"{output} is both source and output. Use a separate output directory.")

    # These calls are made only for the errors that they raise. With existing tables, `plan_run` raises
    # the source's error instead, so that the `runs` table records it.
    shards_by_table = {table_name: list_shards(output, table_name) for table_name in TABLE_SCHEMAS}
    if not shards_by_table["images"]:
        if is_table_file(source):
            source.get_version()
        else:
            next(source.walk(), None)

    return RunContext(
        config=config,
        run_id=run_id,
        source=source,
        output=output,
        requested_checkpoint=None if config.model is None else load_model(config.model),
        recorder=recorder,
    )


@contextmanager
def acquire_write_lease(run: RunContext) -> Iterator[TableWriter | None]:
    """Hold the lease on the tables, and record the run and its outcome in the `runs` table.

    Tables of an older format are migrated first, and a commit that an earlier run left pending is finished.

    Args:
        run: The result of `prepare_run`.

    Yields:
        The writer of the tables, or None in a dry run, which acquires no lease.

    Raises:
        EgparseError: Another run holds the lease.
    """
    if run.config.dry_run:
        yield None
        return
    with Lease(run.output, run.run_id, TableState) as lease:
        writer = TableWriter(lease)
        writer.recover()
        with run.recorder.track_run(writer):
            yield writer


def plan_run(run: RunContext) -> RunPlan:
    """Select the model, list the source and compare it with the tables. This step only reads.

    Args:
        run: The result of `prepare_run`.

    Returns:
        The plan, which must pass `planner.validate_plan` before it is executed.

    Raises:
        EgparseError: The source or the tables cannot be read.
    """
    state = TableState.read(run.output)
    checkpoint = run.requested_checkpoint or load_default_checkpoint(run.output, state)
    shard_indices = list_paired_shards(run.output, state)
    listing = list_source_images(run.source, run.output, run.config, request_versions=bool(shard_indices))
    shard_count = max(shard_indices, default=-1) + 1
    logger.debug("The source has %d images, the tables %d shards", len(listing.images), shard_count)
    existing_images = iter_image_batches(run.output, shard_indices, PLANNING_COLUMNS)
    plan = build_plan(listing.images, existing_images, shard_count, checkpoint.id, run.config.settings_id)
    feed = None
    if listing.feed_rows is not None:
        vocabulary = load_vocabulary(run.config.vocabulary)
        feed = ShardedFeed.from_rows(
            listing.feed_rows, listing.images["image_id"], plan.source_shards, vocabulary
        )
    return RunPlan(
        plan=plan,
        checkpoint=checkpoint,
        shard_count=shard_count,
        skipped_count=listing.skipped_count,
        rejection_reason=_get_rejection_reason(run, state, plan),
        feed=feed,
        newer_model_id=find_newer_bundled_model(checkpoint.id),
    )


def summarize_plan(run: RunContext, run_plan: RunPlan) -> RunSummary:
    """Return a summary with the counts of `run_plan` and no results yet. The `runs` row reports it."""
    counts = run_plan.plan.counts | {"skipped": run_plan.skipped_count}
    run.recorder.summary = RunSummary(
        output=run.output.url,
        model_id=run_plan.checkpoint.id,
        plan=counts,
        newer_model_id=run_plan.newer_model_id,
    )
    return run.recorder.summary


def execute_plan(
    run: RunContext, run_plan: RunPlan, writer: TableWriter, reporter: ProgressReporter
) -> RunSummary:
    """Run `copy_checkpoint`, `parse_images` and `finalize_run`, and return the final summary."""
    copy_checkpoint(run, run_plan)
    summary = parse_images(run, run_plan, writer, reporter)
    return finalize_run(run, run_plan, writer, summary)


def copy_checkpoint(run: RunContext, run_plan: RunPlan) -> None:
    """Copy the checkpoint to the output directory, where workers and later runs read it. Idempotent."""
    checkpoint_file = get_model_path(run.output, run_plan.checkpoint.id)
    if not checkpoint_file.exists():
        checkpoint_file.write(run_plan.checkpoint.data)


def parse_images(
    run: RunContext, run_plan: RunPlan, writer: TableWriter, reporter: ProgressReporter
) -> RunSummary:
    """Parse the pending images in a Ray job, and commit the results while it runs.

    If the job fails or the run is interrupted, the results so far are committed before the exception
    propagates. If no image is pending, Ray is not started.

    Args:
        run: The result of `prepare_run`.
        run_plan: A validated plan whose checkpoint has been copied.
        writer: The result of `acquire_write_lease`.
        reporter: Receives the progress and the job's log lines.

    Returns:
        The summary, without its duration.

    Raises:
        LeaseLostError: Another run has acquired the lease.
        EgparseError: The Ray job failed.
    """
    summary = summarize_plan(run, run_plan)
    pending_images = run_plan.plan.pending_images
    if not len(pending_images):
        return summary

    def commit(changes: pa.Table) -> None:
        writer.commit(changes, source=run.source.url, model_id=run_plan.checkpoint.id)
        if run_plan.feed:
            update_product_shards(writer, run_plan.feed, pc.unique(changes["shard"]).to_pylist())

    if not list_shards(run.output, "products"):
        update_product_shards(writer, run_plan.feed, [0])  # readers get the schema while the job runs
    job_config = _build_job_config(run, run_plan)
    job_config, pending_images = write_reuse_index(job_config, pending_images, run_plan.shard_count)
    job_config.pending_images_file.write(serialize_table(pending_images.drop_columns("failed_before")))
    previously_failed_ids = pending_images["image_id"].filter(pending_images["failed_before"])
    collector = ResultCollector(job_config.results_directory, summary, previously_failed_ids.combine_chunks())
    use_ray = run.config.ray_address is not None or len(pending_images) > MAX_SUBPROCESS_IMAGE_COUNT
    try:
        with submit_job(
            JOB_MODULE if use_ray else SUBPROCESS_JOB_MODULE,
            job_config.write(),
            address=run.config.ray_address,
            run_id=run.run_id,
            on_log_line=reporter.report_log_line,
            use_ray=use_ray,
        ) as job:
            _poll_job(job, len(pending_images), collector, commit, reporter)
    except BaseException:
        with suppress(StorageError):
            # A lost lease also stops the job. Renewing first reports LeaseLostError as the root cause.
            writer.lease.renew()
            collector.collect_chunks()
            collector.flush_buffer(commit)
            job_config.staging_directory.delete_recursive()
        raise
    collector.flush_buffer(commit)
    job_config.staging_directory.delete_recursive()
    return summary


def finalize_run(run: RunContext, run_plan: RunPlan, writer: TableWriter, summary: RunSummary) -> RunSummary:
    """Update `products`, commit the removals, and record the source and the model. Idempotent.

    Args:
        run: The result of `prepare_run`.
        run_plan: A validated plan.
        writer: The result of `acquire_write_lease`.
        summary: The result of `parse_images`.

    Returns:
        `summary`, with the product counts and the duration of the run.

    Raises:
        LeaseLostError: Another run has acquired the lease.
    """
    # `products` is updated first, so that none of its rows refers to a removed image.
    product_counts = update_products(writer, run_plan.feed)
    summary.products = product_counts if run_plan.feed else None

    removed_images = run_plan.plan.removed_images
    has_shards = run_plan.shard_count > 0 or len(run_plan.plan.pending_images) > 0
    if not has_shards:
        # Removing a nonexistent image writes an empty shard 0, from which readers get the schema.
        removed_images = pa.table({"image_id": [""], "shard": [0]})
    state_updates = {"source": run.source.url, "model_id": run_plan.checkpoint.id}
    writer.commit(build_removals(removed_images), **state_updates)
    # A commit without rows does not update the state.
    writer.lease.update(**state_updates)
    summary.duration_seconds = run.recorder.elapsed_seconds
    run.recorder.summary = summary
    return summary


def _get_rejection_reason(run: RunContext, state: TableState, plan: Plan) -> str | None:
    if plan.existing_count and state.source not in (None, run.source.url):
        return f"{run.output} was built from {state.source}, not from {run.source}"
    if plan.is_mass_removal():
        return f"This run would remove {len(plan.removed_images):,} of the {plan.existing_count:,} images"
    return None


def _build_job_config(run: RunContext, run_plan: RunPlan) -> ParseJobConfig:
    local_directory = _find_local_directory(run_plan.plan.pending_images["uri"])
    return ParseJobConfig(
        output=run.output.url,
        run_id=run.run_id,
        model_id=run_plan.checkpoint.id,
        settings_id=run.config.settings_id,
        windows=run.config.windows,
        precision=run.config.precision,
        device=run.config.device,
        max_workers=run.config.max_workers,
        local_image_directories=[local_directory] if local_directory else [],
    )


def _find_local_directory(uris: pa.ChunkedArray) -> str | None:
    """Return the first existing directory among those of the images that have a local path."""
    for local_path in uris.filter(pc.starts_with(uris, "/")):
        directory = os.path.dirname(local_path.as_py())
        if os.path.isdir(directory):
            return directory
    return None


def _poll_job(
    job: Job,
    image_count: int,
    collector: ResultCollector,
    commit: Callable[[pa.Table], None],
    reporter: ProgressReporter,
) -> None:
    """Collect results until all `image_count` images have one, and commit them periodically."""
    remaining_count = image_count
    commit_deadline = time.monotonic() + COMMIT_INTERVAL_SECONDS
    while remaining_count > 0:
        # Read the status first: if the job had already ended, the listing includes its last files.
        was_running = job.is_running()
        chunk_count = collector.collect_chunks()
        remaining_count = image_count - collector.summary.attempted_count
        reporter.report_progress("Parsing", collector.summary.attempted_count, image_count)

        if not chunk_count:
            if not was_running:
                raise EgparseError(
                    f"The Ray job ended with {remaining_count:,} images unprocessed. "
                    "Rerun the command to resume."
                )
            is_near_end = remaining_count <= FINAL_IMAGE_COUNT
            time.sleep(FINAL_POLL_INTERVAL_SECONDS if is_near_end else POLL_INTERVAL_SECONDS)

        if time.monotonic() > commit_deadline or collector.buffered_row_count > MAX_UNCOMMITTED_IMAGES:
            collector.flush_buffer(commit)
            commit_deadline = time.monotonic() + COMMIT_INTERVAL_SECONDS
