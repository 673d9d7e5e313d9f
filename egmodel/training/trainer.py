"""The training step, and the state that lets a run resume."""

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from egmodel.devices import supports_bf16
from egmodel.models.egresnet import EGResNet
from egmodel.models.layers import normalize_images, resize_bilinear
from egmodel.training import losses
from egmodel.training.batch_dataset import Batch, BatchDataset
from egmodel.training.distillation.features import FEATURE_CHANNELS
from egmodel.training.optimizers import build_optimizers


class TrainingModel(nn.Module):
    """A model with its training-only projection to the teacher's features.

    Args:
        model: Has `compute_logits_and_features`.
        with_projection: Whether the model learns from teacher features.
    """

    def __init__(self, model: nn.Module, *, with_projection: bool) -> None:
        super().__init__()
        self.model = model
        self.projection = None
        if with_projection:
            assert isinstance(model, EGResNet)
            self.projection = nn.Conv2d(model.backbone.stage5_channels, FEATURE_CHANNELS, 1)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        logits, features = self.model.compute_logits_and_features(images)  # type: ignore[operator]
        return logits, self.projection(features) if self.projection else None


class Trainer:
    """Trains an `EGResNet` or a `Teacher` on the dataset's device; data-parallel under torch.distributed."""

    def __init__(self, model: nn.Module, dataset: BatchDataset) -> None:
        self.dataset, self.device, self.recipe = dataset, dataset.device, dataset.recipe
        self.step = 0
        self.module = TrainingModel(model, with_projection=dataset.has_teacher_features)
        self.module.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

        has_bf16 = supports_bf16(self.device)
        self.use_amp = has_bf16 or self.device.type == "cuda"
        self.autocast_dtype = torch.bfloat16 if has_bf16 else torch.float16
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.use_amp and not has_bf16)
        named_parameters = (
            (name.removeprefix("model."), parameter) for name, parameter in self.module.named_parameters()
        )
        self.optimizers = build_optimizers(
            named_parameters, self.recipe, torch.bfloat16 if has_bf16 else torch.float32
        )
        is_parallel = torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1
        self.parallel_module = DistributedDataParallel(self.module) if is_parallel else self.module

    def train(self) -> Iterator[Tensor]:
        """Run the remaining steps and yield each loss. Reading its value waits for the GPU."""
        self.module.train()
        while self.step < self.recipe.steps:
            yield self.train_step(self.dataset[self.step])

    def train_step(self, batch: Batch) -> Tensor:
        """Update the weights from one batch, and return its loss."""
        # All crops have one shape, so the search for the fastest convolution kernels runs once.
        with torch.backends.cudnn.flags(enabled=True, benchmark=True):
            loss = self.compute_loss(batch)
            self.scaler.scale(loss).backward()
        for optimizer in self.optimizers.values():
            for group in optimizer.param_groups:
                group["lr"] = group["initial_lr"] * self.recipe.get_lr_multiplier(self.step)
            self.scaler.step(optimizer)
            optimizer.zero_grad()
        self.scaler.update()
        self.step += 1
        return loss.detach()

    def compute_loss(self, batch: Batch) -> Tensor:
        """Return the recipe's weighted sum of losses."""
        images = normalize_images(batch.images.permute(0, 2, 3, 1).contiguous())
        with torch.autocast(self.device.type, self.autocast_dtype, enabled=self.use_amp):
            logits, student_features = self.parallel_module(images)
        logits = resize_bilinear(logits.float(), batch.allowed.shape[1:3])
        probabilities = logits.permute(0, 2, 3, 1).flatten(1, 2).softmax(dim=2)  # (n, pixels, classes)
        allowed = batch.allowed.flatten(1, 2)

        loss = losses.compute_set_cross_entropy(probabilities, allowed)
        if self.recipe.dice_weight:
            loss = loss + self.recipe.dice_weight * losses.compute_dice_loss(probabilities, allowed)
        if self.recipe.area_weight:
            deficits = losses.compute_area_deficits(probabilities, allowed, *batch.area_constraints)
            loss = loss + self.recipe.area_weight * deficits.sum(dim=1).mean()
        if batch.teacher_features is not None:
            student_features = resize_bilinear(student_features.float(), batch.teacher_features.shape[1:3])
            distance = losses.compute_distillation_loss(
                student_features.permute(0, 2, 3, 1), batch.teacher_features
            )
            loss = loss + self.recipe.distillation_weight * distance
        return loss

    def state_dict(self) -> dict[str, Tensor]:
        """Return the step, the weights and the optimizer states as flat tensors, for safetensors."""
        sections = {"trainer": {"step": torch.tensor(self.step)}, "module": self.module.state_dict()}
        for name, optimizer in self.optimizers.items():
            sections |= {f"{name} {index}": state for index, state in optimizer.state_dict()["state"].items()}
        return {
            f"{section}/{key}": tensor.contiguous()
            for section, tensors in sections.items()
            for key, tensor in tensors.items()
        }

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """Continue from the result of `state_dict`."""
        sections: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for full_key, tensor in state.items():
            section, key = full_key.split("/")
            # The fused optimizer needs its moments in the memory format of their parameters.
            memory_format = torch.channels_last if tensor.ndim == 4 else torch.contiguous_format
            sections[section][key] = tensor.contiguous(memory_format=memory_format)
        self.step = int(sections.pop("trainer")["step"])
        self.module.load_state_dict(sections.pop("module"))
        for name, optimizer in self.optimizers.items():
            moments = {
                int(section.split()[1]): sections[section] for section in sections if section.startswith(name)
            }
            optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})
