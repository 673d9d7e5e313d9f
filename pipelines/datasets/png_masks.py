"""Decodes PNG masks as image editors, optimizers and annotation tools save them."""

import io
import threading
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from egmodel.classes import BACKGROUND_INDEX, IGNORE_INDEX
from egmodel.errors import EgparseError
from pipelines.datasets.palette import PALETTE, pack_colors
from pipelines.storage import StoragePath
from pipelines.storage.concurrency import map_in_threads

_BLACK, _WHITE = 0x000000, 0xFFFFFF
_GRAY_STEP = 0x010101  # multiplies a gray level to give its 0xRRGGBB value
_CLASS_INDEX_BY_COLOR = {color: index for index, color in enumerate(pack_colors(PALETTE).tolist())}


@dataclass(frozen=True)
class _DecodedMask:
    """The content of one file, before the dataset decides the meaning of 255.

    Attributes:
        values: Integers, (height, width).
        has_export_palette: Whether the file has the colors of PALETTE, in which 255 is always ignored.
        is_inverted: Whether the file's palette has white at index 0, which other tools use as background.
    """

    values: np.ndarray
    has_export_palette: bool = False
    is_inverted: bool = False

    @property
    def has_ignore_value(self) -> bool:
        return bool((self.values == IGNORE_INDEX).any())

    @property
    def has_class_ids(self) -> bool:
        return bool(((self.values != BACKGROUND_INDEX) & (self.values != IGNORE_INDEX)).any())


class PngMaskReader:
    """Reads the masks of one dataset.

    In a mask of only 0 and 255, 255 is either ignored or the foreground, and the other masks decide. It
    is ignored if any of them has 255 beside a class id. It is the foreground if there are two classes
    and none has a class id. Any other case is an error.

    Args:
        paths: All masks of the dataset. They are scanned once, when a mask first needs that decision.
        class_count: The number of classes, including the background.
    """

    def __init__(self, paths: Sequence[StoragePath], class_count: int) -> None:
        self._paths = paths
        self._class_count = class_count
        self._scan_lock = threading.Lock()
        self._scan_result: tuple[StoragePath | None, bool] | None = None

    def read_mask(self, path: StoragePath) -> np.ndarray:
        """Return the class indices of the mask at `path`, an integer array (height, width)."""
        mask = _decode_mask(path, self._class_count)
        if mask.has_export_palette or mask.has_class_ids or not mask.has_ignore_value:
            return mask.values
        class_id_path, is_ignore_value_used = self._scan_masks()
        if is_ignore_value_used:
            return mask.values
        if self._class_count > 2:
            cause = f"there are {self._class_count} classes, so 255 may be any of them or pixels to ignore"
        elif class_id_path:
            cause = f"{class_id_path} has the class id 1, so 255 may be that class or pixels to ignore"
        elif mask.is_inverted:
            cause = "its palette has white at index 0, so either color may be the background"
        else:
            return (mask.values == IGNORE_INDEX).astype(np.uint8)
        raise EgparseError(
            f"{path} has only black (0) and white (255), and {cause}. Save it as a grayscale PNG with a "
            "class id in place of 255."
        )

    def _scan_masks(self) -> tuple[StoragePath | None, bool]:
        """Return a mask that has a class id, if any does, and whether one has 255 beside a class id."""
        with self._scan_lock:
            if self._scan_result is None:
                flags = map_in_threads(self._inspect_mask, self._paths)
                paths = (path for path, (has_ids, _) in zip(self._paths, flags, strict=True) if has_ids)
                self._scan_result = next(paths, None), any(map(all, flags))
            return self._scan_result

    def _inspect_mask(self, path: StoragePath) -> tuple[bool, bool]:
        try:
            mask = _decode_mask(path, self._class_count)
        except (EgparseError, OSError, ValueError):
            return False, False  # `read_mask` reports the error for that file.
        return mask.has_class_ids, mask.has_ignore_value


def open_png(path: StoragePath) -> Image.Image:
    return Image.open(io.BytesIO(path.read()), formats=["PNG"])


def _decode_mask(path: StoragePath, class_count: int) -> _DecodedMask:
    image = open_png(path)
    if image.mode == "I;16":
        values = np.asarray(image)
        return _DecodedMask(np.where(values == 0xFFFF, IGNORE_INDEX, values))
    if image.mode in ("1", "L"):
        return _DecodedMask(np.asarray(image.convert("L")))

    pixels = np.asarray(image.convert("RGBA"))
    colors, alpha = pack_colors(pixels[..., :3]), pixels[..., 3]
    has_variable_alpha = alpha.min() != alpha.max()
    if image.mode == "P" and not (has_variable_alpha and colors.min() == colors.max()):
        return _decode_palette_mask(image, colors, class_count)
    if has_variable_alpha:
        visible_colors = np.unique(colors[alpha > 0])
        class_indices = _convert_colors(visible_colors)
        is_class_color = class_indices is not None and 0 < class_indices[0] < class_count
        if len(visible_colors) == 1 and not is_class_color:
            return _DecodedMask(_convert_alpha(path, alpha, class_count))
    class_indices = _convert_colors(np.where(alpha > 0, colors, _BLACK) if has_variable_alpha else colors)
    if class_indices is None:
        raise EgparseError(
            f"{path} has colors that match no class. Save it as a grayscale or palette PNG of class ids."
        )
    return _DecodedMask(class_indices if alpha.any() or class_count > 2 else np.zeros_like(alpha))


def _decode_palette_mask(image: Image.Image, colors: np.ndarray, class_count: int) -> _DecodedMask:
    """Use the colors if they encode class ids, since tools reorder palettes. Otherwise use the indices."""
    palette = pack_colors(np.reshape(image.getpalette() or [], (-1, 3)))
    levels, remainders = np.divmod(palette, _GRAY_STEP)
    if not remainders.any():
        # An optimizer's palette has the gray levels of one file. A display palette covers all classes.
        has_display_levels = ((levels >= class_count) & (levels != IGNORE_INDEX)).any()
        if not (has_display_levels and len(palette) >= class_count):
            return _DecodedMask(colors // _GRAY_STEP, is_inverted=palette[:2].tolist() == [_WHITE, _BLACK])
        return _DecodedMask(np.asarray(image))

    # Black and white are in most palettes, so they alone do not identify PALETTE.
    used_colors = set(np.unique(colors).tolist())
    identifying_colors = set(palette.tolist()) if used_colors <= {_BLACK, _WHITE} else used_colors
    class_indices = _convert_colors(colors)
    if class_indices is not None and identifying_colors <= _CLASS_INDEX_BY_COLOR.keys():
        return _DecodedMask(class_indices, has_export_palette=True)
    return _DecodedMask(np.asarray(image))


def _convert_colors(packed_colors: np.ndarray) -> np.ndarray | None:
    """Return the class indices of PALETTE colors, or else gray levels. None if the colors are neither."""
    colors, color_indices = np.unique(packed_colors, return_inverse=True)
    if all(color in _CLASS_INDEX_BY_COLOR for color in colors.tolist()):
        return np.array([_CLASS_INDEX_BY_COLOR[color] for color in colors.tolist()])[color_indices]
    levels, remainders = np.divmod(colors, _GRAY_STEP)
    return None if remainders.any() else levels[color_indices]


def _convert_alpha(path: StoragePath, alpha: np.ndarray, class_count: int) -> np.ndarray:
    """Read an alpha channel as class ids, or as the opacity of the only class."""
    if ((alpha > 0) & (alpha < class_count)).any() and np.isin(alpha, [*range(class_count), 255]).all():
        return alpha
    if class_count > 2:
        raise EgparseError(
            f"{path} has its mask in the alpha channel, which does not say which of the {class_count - 1} "
            "classes is opaque. Save it as a grayscale PNG of class ids."
        )
    return (alpha > alpha.max() // 2).astype(np.uint8)
