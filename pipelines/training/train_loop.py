"""The per-worker training loop, with resumption, validation and progress reports."""

import hashlib
import json
import logging
import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass

import safetensors.torch
import torch
from torch import nn

from egmodel.errors import EgparseError
from egmodel.training.batch_dataset import BatchDataset
from egmodel.training.trainer import Trainer
from pipelines.storage import StoragePath
from pipelines.training.run_directory import PROGRESS_FILENAME, TRAINER_STATE_FILENAME, JobProgress

logger = logging.getLogger(__name__)

SAVE_INTERVAL_SECONDS = 60
REPORT_INTERVAL_SECONDS = 2
MAX_CURVE_POINTS = 100
CURVE_POINTS_PER_VALIDATION = 10


@dataclass(kw_only=True)
class WorkerContext:
    """The environment of one data-parallel worker.

    Attributes:
        directory: The run directory. Only rank 0 writes to it.
        rank: The worker's rank in the process group.
        device: The worker's device.
        progress: The job's progress, initially that of the previous attempt.
        last_report_time: When the progress file was last written, by `time.monotonic`.
    """

    directory: StoragePath
    rank: int
    device: torch.device
    progress: JobProgress
    last_report_time: float = -math.inf

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def report_progress(
        self, phase: str, completed_count: int, total_count: int, *, force: bool = False
    ) -> None:
        """Update `progress`, and write it if `force` is set, `phase` is complete or a report is due."""
        self.progress.phase = phase
        self.progress.completed_count = completed_count
        self.progress.total_count = total_count
        is_due = time.monotonic() - self.last_report_time > REPORT_INTERVAL_SECONDS
        if self.is_rank_zero and (force or is_due or completed_count == total_count):
            (self.directory / PROGRESS_FILENAME).write(json.dumps(asdict(self.progress)).encode())
            self.last_report_time = time.monotonic()


def fit_model(
    context: WorkerContext,
    model: nn.Module,
    dataset: BatchDataset,
    phase: str,
    compute_val_miou: Callable[[], float] | None = None,
) -> None:
    """Train `model` in place, resuming from the trainer state in the run directory if there is one.

    Args:
        context: The worker. Its `progress` receives the curve, the recipe and the weight digests.
        model: The student or the teacher.
        dataset: The batches, and the recipe that sets the step count.
        phase: The label of the progress bar.
        compute_val_miou: Evaluates the current weights for the curve, or None to skip validation.

    Raises:
        EgparseError: The loss is not finite.
    """
    step_count = dataset.recipe.steps
    state_path = context.directory / TRAINER_STATE_FILENAME
    trainer = Trainer(model, dataset)
    if state_path.exists():
        trainer.load_state_dict(safetensors.torch.load(state_path.read()))
        logger.info("Resuming at step %d of %d", trainer.step, step_count)
    progress = context.progress
    progress.curve = [point for point in progress.curve if point["step"] <= trainer.step]
    progress.resumed_at_step = trainer.step
    progress.recipe = asdict(dataset.recipe)

    curve_interval = math.ceil(step_count / MAX_CURVE_POINTS)
    validation_interval = curve_interval * CURVE_POINTS_PER_VALIDATION
    last_save_time = -math.inf
    recent_losses = []
    for loss in trainer.train():
        # Intervals are counted from the end, so that the last step is always recorded and validated.
        remaining_steps = step_count - trainer.step
        recent_losses.append(loss)
        if remaining_steps % curve_interval == 0:
            # Losses are read only here, so that the host prepares the next step while a GPU computes.
            mean_loss = torch.stack(recent_losses).mean().item()
            recent_losses.clear()
            if not math.isfinite(mean_loss):
                raise EgparseError(
                    f"The loss is {mean_loss} at step {trainer.step}. Check the initial weights."
                )
            val_miou = None
            if context.is_rank_zero and compute_val_miou and remaining_steps % validation_interval == 0:
                val_miou = compute_val_miou()
            progress.curve.append({"step": trainer.step, "loss": mean_loss, "val_miou": val_miou})

        # The progress is written before the state, so that a resumed curve has no gap.
        is_save_due = context.is_rank_zero and time.monotonic() - last_save_time > SAVE_INTERVAL_SECONDS
        context.report_progress(phase, trainer.step, step_count, force=is_save_due)
        if is_save_due:
            state_path.write(safetensors.torch.save(trainer.state_dict()))
            last_save_time = time.monotonic()

    progress.weight_digests = _gather_weight_digests(model)
    context.report_progress(phase, step_count, step_count)


def _gather_weight_digests(model: nn.Module) -> list[str]:
    """Return a hash of the parameters of each worker's model. Every worker must call this."""
    parameters = {name: parameter.contiguous() for name, parameter in model.named_parameters()}
    digest = hashlib.sha256(safetensors.torch.save(parameters)).hexdigest()[:16]
    digests = [""] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(digests, digest)
    return digests
