"""Initial weights: an ImageNet backbone or a checkpoint. The backbone is never randomly initialized."""

import os
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load

from egmodel.checkpoint import Checkpoint
from egmodel.config import ModelConfig
from egmodel.errors import EgparseError
from egmodel.models.egresnet import EGResNet

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


def get_backbone_repository(backbone: str) -> str:
    """Return the Hugging Face repository with the ImageNet weights of `backbone`, such as `resnet18`."""
    return f"timm/{backbone}.a1_in1k"


def download_backbone(backbone: str) -> bytes:
    """Return the ImageNet weights of `backbone` as a safetensors file."""
    from huggingface_hub import hf_hub_download

    repository = get_backbone_repository(backbone)
    try:
        return Path(hf_hub_download(repository, "model.safetensors")).read_bytes()
    except Exception as error:  # the hub client raises its own errors and those of its HTTP library
        raise EgparseError(
            f"Cannot download {repository} from huggingface.co ({type(error).__name__}). Pass its "
            "model.safetensors with --backbone-weights."
        ) from None


def initialize_from_backbone(data: bytes, config: ModelConfig) -> EGResNet:
    """Build a model with a pretrained backbone and a randomly initialized head.

    Args:
        data: A safetensors file of an ImageNet ResNet, with torchvision's or timm's keys.
        config: The architecture and the classes.

    Raises:
        EgparseError: `data` does not match the backbone of `config`.
    """
    model = EGResNet(config.architecture, len(config.classes))
    try:
        weights = {name: tensor for name, tensor in load(data).items() if not name.startswith("fc.")}
        model.backbone.load_state_dict(weights)
    except (SafetensorError, RuntimeError):
        raise EgparseError(
            f"The backbone weights are not a safetensors file of a {config.architecture.backbone}."
        ) from None
    return model


def initialize_from_checkpoint(checkpoint: Checkpoint, config: ModelConfig) -> EGResNet:
    """Build a model with the weights of `checkpoint`, for a possibly different list of classes.

    Args:
        checkpoint: A model with the architecture of `config`.
        config: A class whose name is in `checkpoint` keeps its classifier weights; the others get
            random ones.
    """
    model = EGResNet(config.architecture, len(config.classes))
    weights = checkpoint.build_model().state_dict()
    checkpoint_classes = checkpoint.config.classes
    for key, tensor in model.classifier.state_dict(prefix="classifier.").items():
        for index, class_name in enumerate(config.classes):
            if class_name in checkpoint_classes:
                tensor[index] = weights[key][checkpoint_classes.index(class_name)]
        weights[key] = tensor
    model.load_state_dict(weights)
    return model
