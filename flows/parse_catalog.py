"""The parse-catalog flow: the steps of `pipelines.parsing.pipeline` as Prefect tasks."""

from typing import Any

from prefect import flow, get_run_logger, task
from prefect.runtime import flow_run

from flows.parameters import build_flow_signature, get_config_description
from flows.reporting import PrefectProgressReporter, create_text_artifact, emit_event_on_exit
from flows.task_options import NO_RETRIES, RETRY_ON_STORAGE_ERROR
from pipelines.parsing import pipeline
from pipelines.parsing.config import ParseConfig
from pipelines.parsing.pipeline import RunContext
from pipelines.parsing.planner import RunPlan, validate_plan
from pipelines.parsing.summary import RunSummary
from pipelines.tables.writer import TableWriter

# Planning and removal take time in proportion to the catalog size, so this only bounds a hung task.
CATALOG_TIMEOUT_SECONDS = 12 * 3600
CHECKPOINT_TIMEOUT_SECONDS = 3600


@task(name="plan", timeout_seconds=CATALOG_TIMEOUT_SECONDS, **RETRY_ON_STORAGE_ERROR)
def plan_run(run: RunContext) -> RunPlan:
    """List the source and compare it with the tables."""
    return pipeline.plan_run(run)


@task(name="copy-checkpoint", timeout_seconds=CHECKPOINT_TIMEOUT_SECONDS, **RETRY_ON_STORAGE_ERROR)
def copy_checkpoint(run: RunContext, run_plan: RunPlan) -> None:
    """Copy the checkpoint to the output directory."""
    pipeline.copy_checkpoint(run, run_plan)


# No retries: a partial commit makes the plan stale, and a new flow run resumes from a new plan.
# No timeout: the Ray job fails by itself when it makes no progress.
@task(name="parse-images", **NO_RETRIES)
def parse_images(run: RunContext, run_plan: RunPlan, writer: TableWriter) -> RunSummary:
    """Parse the pending images in a Ray job, and commit the results."""
    return pipeline.parse_images(run, run_plan, writer, PrefectProgressReporter())


@task(name="finalize-run", timeout_seconds=CATALOG_TIMEOUT_SECONDS, **RETRY_ON_STORAGE_ERROR)
def finalize_run(run: RunContext, run_plan: RunPlan, writer: TableWriter, summary: RunSummary) -> RunSummary:
    """Update the products, commit the removals, and record the source and the model."""
    return pipeline.finalize_run(run, run_plan, writer, summary)


@task(name="check-failures", **NO_RETRIES)
def check_failures(summary: RunSummary, max_fraction: float) -> None:
    """Fail if the failed images exceed `max_fraction`."""
    summary.validate_failure_fraction(max_fraction)


@flow(name="parse-catalog", description=get_config_description(ParseConfig))
@build_flow_signature(ParseConfig)
def parse_catalog(*args: Any, **kwargs: Any) -> RunSummary:
    """Run the parse pipeline. The parameters are the fields of `ParseConfig`."""
    config = ParseConfig(*args, **kwargs)
    logger = get_run_logger()
    run = pipeline.prepare_run(config, flow_run.id)

    with emit_event_on_exit(run), pipeline.acquire_write_lease(run) as writer:
        run_plan = plan_run(run)
        summary = pipeline.summarize_plan(run, run_plan)
        logger.info(summary.format_plan())
        summary_lines = [summary.format_plan()]
        try:
            validate_plan(run_plan, allow_mass_removal=config.allow_mass_removal)
            if writer is None:  # dry run
                return summary
            copy_checkpoint(run, run_plan)
            summary = parse_images(run, run_plan, writer)
            summary = finalize_run(run, run_plan, writer, summary)

            result_lines = summary.format_results()
            logger.info(result_lines[0])
            summary_lines.extend(result_lines)
            check_failures(summary, config.max_failure_share)
        finally:
            create_text_artifact("parse-summary", summary_lines)
    return summary
