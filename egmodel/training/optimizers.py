"""Muon, and the optimizers and learning-rate schedules of a recipe."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from egmodel.training.recipes import Recipe

MOMENTUM = 0.9
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
NEWTON_SCHULZ_STEPS = 4
ADAM_UPDATE_RMS = 0.2  # of a typical Adam update, so that the two optimizers share a learning rate


class Muon(torch.optim.Optimizer):
    """Momentum whose update is orthogonalized, for convolution weights.

    Jordan et al., "Muon: An optimizer for hidden layers in neural networks". `torch.optim.Muon` accepts
    only matrices, and computes in bfloat16 even on CPUs that emulate it.

    Args:
        params: 4-D weights.
        lr: The learning rate.
        weight_decay: Decoupled weight decay.
        dtype: The precision of the orthogonalization.
    """

    def __init__(
        self, params: Iterable[nn.Parameter], lr: float, weight_decay: float, dtype: torch.dtype
    ) -> None:
        super().__init__(list(params), {"lr": lr, "weight_decay": weight_decay})
        self.dtype = dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        params_by_shape = defaultdict(list)
        for param in group["params"]:
            params_by_shape[param.shape].append(param)
            if not self.state[param]:
                self.state[param]["momentum"] = torch.zeros_like(param)
        # Weights of one shape are orthogonalized as one batch, which saves a GPU most kernel launches.
        for params in params_by_shape.values():
            momenta = [self.state[param]["momentum"] for param in params]
            nesterov_updates = [param.grad for param in params]
            torch._foreach_lerp_(momenta, nesterov_updates, 1 - MOMENTUM)
            torch._foreach_lerp_(nesterov_updates, momenta, MOMENTUM)
            stacked = torch.stack([update.permute(0, 2, 3, 1) for update in nesterov_updates])
            matrices = orthogonalize(stacked.flatten(2).to(self.dtype))
            updates = matrices.float().reshape(stacked.shape).permute(0, 1, 4, 2, 3)
            step_size = group["lr"] * ADAM_UPDATE_RMS * max(matrices.shape[1:]) ** 0.5
            torch._foreach_mul_(params, 1 - group["lr"] * group["weight_decay"])
            torch._foreach_add_(params, updates.unbind(), alpha=-step_size)


def orthogonalize(matrices: Tensor) -> Tensor:
    """Move the singular values of (n, rows, columns) `matrices` toward 1, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT).mT
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    matrices = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=linear)
    return matrices


def build_optimizers(
    named_parameters: Iterable[tuple[str, nn.Parameter]], recipe: Recipe, muon_dtype: torch.dtype
) -> dict[str, torch.optim.Optimizer]:
    """Freeze the recipe's frozen parameters, and divide the others between AdamW and Muon.

    Each parameter group holds its peak learning rate as `initial_lr`.
    """
    muon_params, backbone_params, head_params = (list[nn.Parameter]() for _ in range(3))
    for name, parameter in named_parameters:
        if name.startswith(recipe.frozen_prefixes) or not parameter.requires_grad:
            parameter.requires_grad_(False)
        elif parameter.ndim == 4 and name.startswith(recipe.muon_prefixes):
            muon_params.append(parameter)
        elif name.startswith("backbone."):
            backbone_params.append(parameter)
        else:
            head_params.append(parameter)
    groups = [
        {"params": backbone_params, "lr": recipe.backbone_lr},
        {"params": head_params, "lr": recipe.head_lr},
    ]
    optimizers: dict[str, torch.optim.Optimizer] = {
        "adam": torch.optim.AdamW(groups, weight_decay=recipe.weight_decay, fused=True)
    }
    if muon_params:
        optimizers["muon"] = Muon(muon_params, recipe.backbone_lr, recipe.weight_decay, muon_dtype)
    for optimizer in optimizers.values():
        for group in optimizer.param_groups:
            group["initial_lr"] = group["lr"]
    return optimizers
