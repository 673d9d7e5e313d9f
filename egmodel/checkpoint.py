"""The checkpoint format: one safetensors file with the weights, configuration, calibration and model card."""

import hashlib
import json
import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import safetensors

from egmodel.config import ModelConfig
from egmodel.errors import EgparseError
from egmodel.filesystem import get_filesystem

if TYPE_CHECKING:
    from torch.nn import Module

    from egmodel.models.egresnet import EGResNet

logger = logging.getLogger(__name__)

# Format 2 adds the output stride, the decoder and 8-bit weights. Format 1 is a subset of it.
FORMAT_VERSION = 2
REGISTRY_FORMAT_VERSION = 1
BUNDLED_CHECKPOINT_PATH = Path(__file__).parent / "weights" / "compact.safetensors"
REGISTRY_POINTER_FILENAME = "current.json"

# The file stores the tensors and the calibration of the backbone under a different prefix.
_BACKBONE_PREFIX = "backbone."
_STORED_BACKBONE_PREFIX = "trunk."
# A safetensors file starts with the length of its JSON header, as a little-endian integer of this size.
_HEADER_LENGTH_BYTES = 8
# An 8-bit weight has a tensor of per-output-channel scales, under its own name plus this suffix.
_SCALE_SUFFIX = ".scale"
_MIN_8BIT_WEIGHT_COUNT = 500_000

# Maps a convolution's module name to its input statistics. See `quantization.compute_calibration`.
Calibration = dict[str, dict[str, Any]]


class Checkpoint:
    """A validated checkpoint file in memory. Only `create` and `build_model` import torch.

    Args:
        data: The content of the file.
        name: Identifies the file in error messages.

    Attributes:
        id: The first 16 hexadecimal digits of the SHA-256 of `data`. Tables store it as `model_id`.
        config: The model configuration.
        calibration: The int8 calibration. Empty if the model is not calibrated.
        card: The model card: training data, hyperparameters and metrics.

    Raises:
        EgparseError: `data` is not a checkpoint, is corrupt or has a newer format version.
    """

    def __init__(self, data: bytes, name: str = "the model") -> None:
        try:
            metadata = _read_metadata(data)
            _validate_format_version(metadata, name, "checkpoint", FORMAT_VERSION)
            self.config = ModelConfig.from_dict(metadata["spec"])
            self.calibration: Calibration = _from_stored_keys(metadata["calibration"])
            self.card: dict[str, Any] = metadata["card"]
        except (safetensors.SafetensorError, AttributeError, KeyError, TypeError, ValueError):
            raise EgparseError(
                f"{name} is not an egparse checkpoint, or is corrupt. Specify a .safetensors file "
                "from `egparse train`, a registry, or `bundled`."
            ) from None
        self.data = data
        self.id = hashlib.sha256(data).hexdigest()[:16]

    @classmethod
    def create(
        cls,
        model: "Module",
        config: ModelConfig,
        calibration: Calibration | None = None,
        card: dict[str, Any] | None = None,
        *,
        use_8bit_weights: bool = False,
    ) -> Self:
        """Serialize a model. Equal arguments give identical bytes, and therefore the same `id`.

        Args:
            model: An `EGResNet` on any device.
            config: The configuration that `model` was built from.
            calibration: The result of `compute_calibration`. int8 inference requires it.
            card: JSON-serializable model card fields.
            use_8bit_weights: Whether to store the large convolutions in 8 bits, which almost halves the file.
        """
        from safetensors.torch import save

        tensors = {}
        for name, tensor in model.state_dict().items():
            if use_8bit_weights and tensor.numel() >= _MIN_8BIT_WEIGHT_COUNT:
                scales = tensor.abs().amax(dim=(1, 2, 3), keepdim=True).clamp(min=1e-12) / 127
                tensors[name + _SCALE_SUFFIX] = scales.cpu().contiguous()
                stored_tensor = (tensor / scales).round().char()
            else:
                # float16 halves the file size. BatchNorm vectors are small and can exceed its range.
                stored_tensor = tensor.half() if tensor.ndim > 1 else tensor
            tensors[name] = stored_tensor.cpu().contiguous()
        metadata = {
            "format_version": FORMAT_VERSION,
            "spec": config.to_dict(),
            "calibration": _to_stored_keys(calibration or {}),
            "card": card or {},
        }
        return cls(save(_to_stored_keys(tensors), {"egparse": json.dumps(metadata)}))

    def build_model(self) -> "EGResNet":
        """Return a new float32 model with these weights, on the CPU and in evaluation mode."""
        import torch
        from safetensors.torch import load

        from egmodel.models.egresnet import EGResNet

        with torch.device("meta"):  # Skips the random initialization.
            model = EGResNet(self.config.architecture, len(self.config.classes))
        tensors = _from_stored_keys(load(self.data))
        for scale_name in [name for name in tensors if name.endswith(_SCALE_SUFFIX)]:
            name = scale_name.removesuffix(_SCALE_SUFFIX)
            tensors[name] = tensors[name] * tensors.pop(scale_name)
        model.load_state_dict(tensors, assign=True)
        return model.float().eval()

    @property
    def trained_classes(self) -> tuple[str, ...]:
        """The classes that occur in the training data. The model never predicts the others."""
        return tuple(self.card.get("trained_classes", self.config.classes))


def load_checkpoint(model: str | os.PathLike[str] | None = None) -> Checkpoint:
    """Read a checkpoint.

    Args:
        model: The path or fsspec URL of a checkpoint file or of a registry, whose current version
            is read. None or "bundled" selects the checkpoint that is installed with egparse.

    Raises:
        EgparseError: There is no valid checkpoint at `model`.
    """
    url = "bundled" if model is None else os.fspath(model)
    if url == "bundled":
        return Checkpoint(BUNDLED_CHECKPOINT_PATH.read_bytes(), url)

    filesystem, path = get_filesystem(url)
    pointer_path = f"{path}/{REGISTRY_POINTER_FILENAME}"
    if filesystem.isfile(pointer_path):
        pointer = parse_registry_pointer(filesystem.cat_file(pointer_path), url)
        logger.debug("The current version of the registry %s is %s", url, pointer["version"])
        if pointer["checkpoint"] == "bundled":
            return load_checkpoint()
        path = f"{path}/{pointer['checkpoint']}"
    elif not filesystem.isfile(path):
        raise EgparseError(
            f"No model at {url}. Specify a checkpoint file, a registry with a current version, or `bundled`."
        )
    return Checkpoint(filesystem.cat_file(path), url)


def parse_registry_pointer(data: bytes, registry_url: str) -> dict[str, str]:
    """Parse the file that names the current version of a registry.

    Args:
        data: The content of `current.json`.
        registry_url: Identifies the registry in error messages.

    Returns:
        The current `version`, and its `checkpoint`: "bundled" or a path relative to the registry.

    Raises:
        EgparseError: `data` is corrupt or has a newer format version.
    """
    try:
        fields = json.loads(data)
        _validate_format_version(fields, registry_url, "registry", REGISTRY_FORMAT_VERSION)
        return {"version": fields["version"], "checkpoint": fields["checkpoint"]}
    except (KeyError, TypeError, ValueError):
        raise EgparseError(
            f"{registry_url} is not a registry, or its {REGISTRY_POINTER_FILENAME} is corrupt. "
            "Restore that file, or specify a checkpoint file in the registry."
        ) from None


def _read_metadata(data: bytes) -> dict[str, Any]:
    safetensors.deserialize(data)  # Validates the file, but does not return its metadata.
    header_length = int.from_bytes(data[:_HEADER_LENGTH_BYTES], "little")
    header = json.loads(data[_HEADER_LENGTH_BYTES : _HEADER_LENGTH_BYTES + header_length])
    return json.loads(header["__metadata__"]["egparse"])


def _validate_format_version(fields: dict[str, Any], name: str, format_name: str, max_version: int) -> None:
    version = fields["format_version"]
    if version > max_version:
        raise EgparseError(
            f"{name} has {format_name} format {version}, and this egparse reads up to {max_version}. "
            "Upgrade egparse."
        )


def _to_stored_keys[T](values: dict[str, T]) -> dict[str, T]:
    return _replace_key_prefix(values, _BACKBONE_PREFIX, _STORED_BACKBONE_PREFIX)


def _from_stored_keys[T](values: dict[str, T]) -> dict[str, T]:
    return _replace_key_prefix(values, _STORED_BACKBONE_PREFIX, _BACKBONE_PREFIX)


def _replace_key_prefix[T](values: dict[str, T], old_prefix: str, new_prefix: str) -> dict[str, T]:
    return {
        new_prefix + key.removeprefix(old_prefix) if key.startswith(old_prefix) else key: value
        for key, value in values.items()
    }
