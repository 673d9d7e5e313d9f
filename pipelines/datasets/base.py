"""The format-independent dataset: class names, images with masks, and images with tags."""

import posixpath
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Literal, Self

import numpy as np
from PIL import Image

from egmodel.classes import IGNORE_INDEX
from egmodel.data.image_io import decode_image, encode_image
from egmodel.data.samples import ClassSet, Sample
from egmodel.errors import EgparseError, ImageError
from egmodel.prefetch import map_with_prefetch
from pipelines.class_names import align_class_names
from pipelines.storage import StoragePath

Split = Literal["train", "val", "test", "all"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")

# Larger training images are downscaled once, when they are loaded, instead of once per crop.
MAX_TRAINING_LONG_SIDE = 1200
MAX_REPORTED_ERRORS = 10
LOADER_THREAD_COUNT = 8


@dataclass(frozen=True)
class DatasetFiles:
    """A directory and its listing.

    Attributes:
        root: The directory.
        filenames: The sorted paths of its files, relative to `root`.
        external_images: The directory of the images, if the user keeps them apart from the masks.
    """

    root: StoragePath
    filenames: list[str]
    external_images: "DatasetFiles | None" = None

    @classmethod
    def list_directory(cls, root: StoragePath) -> Self:
        """List the files below `root`, except hidden ones."""
        return cls(root, sorted(entry.name for entry in root.walk() if "/." not in f"/{entry.name}"))

    def find_image(self, names: Sequence[str], subdirectories: Sequence[str]) -> StoragePath | None:
        """Return the first of `names` that is in `external_images`, or else in one of `subdirectories`."""
        if self.external_images and (path := self.external_images.find_image(names, [""])):
            return path
        candidates = (posixpath.join(directory, name) for name in names for directory in subdirectories)
        return next((self.root / name for name in candidates if name in self._filename_set), None)

    @cached_property
    def _filename_set(self) -> frozenset[str]:
        return frozenset(self.filenames)


@dataclass(frozen=True, kw_only=True)
class SampleRecord:
    """A reference to one image and its mask, neither of which has been read yet.

    Attributes:
        id: The identifier that split files and the hash split use.
        image_path: The image file.
        mask_name: The source of the mask, for error messages.
        read_mask: Returns the class indices, an integer array (height, width).
    """

    id: str
    image_path: StoragePath
    mask_name: str
    read_mask: Callable[[], np.ndarray]


@dataclass(frozen=True, kw_only=True)
class TaggedImage:
    """An image that has tags but no mask, and has not been read yet.

    Attributes:
        id: The identifier of the image.
        image_path: The image file.
        items: For each item in the image, its candidate classes. Empty if the image has no clothing.
        pixel_boxes: Empty, or each item's (x_min, y_min, x_max, y_max) in the upright image.
        other_classes: The classes that may appear beside the items, body classes included.
    """

    id: str
    image_path: StoragePath
    items: tuple[ClassSet, ...]
    pixel_boxes: tuple[tuple[float, float, float, float], ...] = ()
    other_classes: ClassSet = ()


@dataclass(frozen=True, kw_only=True)
class SegmentationDataset:
    """The index of a dataset. `iter_samples` reads and validates the files.

    Attributes:
        format_name: The detected format, as printed in model cards.
        classes: The class names, background first.
        records: The images that have a mask.
        list_tagged_images: Returns the images that have only tags.
        validation_errors: The errors found during indexing, which `iter_samples` reports with its own.
        splits: The split of each record id. A record with no entry belongs only to `all`.
    """

    format_name: str
    classes: tuple[str, ...]
    records: list[SampleRecord]
    list_tagged_images: Callable[[], list[TaggedImage]] = list
    validation_errors: list[str] = field(default_factory=list)
    splits: dict[str, Split] = field(default_factory=dict)

    def get_records(self, split: Split) -> list[SampleRecord]:
        """Return the records of `split`, in dataset order."""
        return [record for record in self.records if split in ("all", self.splits.get(record.id))]

    def match_classes(self, reference_classes: Sequence[str]) -> Self:
        """Return the dataset with each class name replaced by its match in `reference_classes`, if any."""
        return replace(self, classes=align_class_names(self.classes, reference_classes))

    def iter_samples(self, records: list[SampleRecord], *, for_training: bool = False) -> Iterator[Sample]:
        """Read and validate `records` in a thread pool.

        Args:
            records: The records to read.
            for_training: Convert each image with `prepare_training_image`, and resize its mask to match.

        Yields:
            A sample for each valid record, in order.

        Raises:
            EgparseError: After the last sample, if any file is invalid. One error lists the invalid
                files, so that they can be fixed together.
        """
        errors = list(self.validation_errors)
        load = partial(self._load_sample_or_error, for_training=for_training)
        with ThreadPoolExecutor(LOADER_THREAD_COUNT) as executor:
            for result in map_with_prefetch(executor, load, records, LOADER_THREAD_COUNT):
                if isinstance(result, Sample):
                    yield result
                else:
                    errors.append(result)
        raise_dataset_errors(errors)

    def _load_sample_or_error(self, record: SampleRecord, *, for_training: bool) -> Sample | str:
        try:
            return self._load_sample(record, for_training=for_training)
        except ImageError as error:
            return f"{record.image_path}: {error}"
        except EgparseError as error:
            return str(error)
        except (OSError, ValueError, KeyError, IndexError) as error:
            return f"{record.mask_name} is corrupt ({error})"

    def _load_sample(self, record: SampleRecord, *, for_training: bool) -> Sample:
        image = record.image_path.read()
        mask = record.read_mask()
        # Decoding at a reduced size validates the file cheaply, and still reports the full size.
        width, height = decode_image(image, long_side=8).size
        if mask.shape != (height, width):
            raise EgparseError(
                f"{record.mask_name} is {mask.shape[1]}x{mask.shape[0]}, but its image is {width}x{height}."
            )
        is_out_of_range = (mask < 0) | (mask >= len(self.classes))
        invalid_indices = mask[is_out_of_range & (mask != IGNORE_INDEX)]
        if len(invalid_indices):
            raise EgparseError(
                f"{record.mask_name} has the class id {invalid_indices[0]}; "
                f"the maximum is {len(self.classes) - 1}."
            )
        mask = mask.astype(np.uint8)
        if for_training:
            image, size = prepare_training_image(image)
            mask = np.asarray(Image.fromarray(mask).resize(size, Image.Resampling.NEAREST))
        return Sample.from_arrays(record.id, image, mask)


def raise_dataset_errors(errors: list[str]) -> None:
    """Raise one EgparseError that lists the first of `errors`, if there are any."""
    if errors:
        header = f"Fix these {len(errors)} errors in the dataset:"
        raise EgparseError("\n  ".join([header, *errors[:MAX_REPORTED_ERRORS]]))


def prepare_training_image(data: bytes) -> tuple[bytes, tuple[int, int]]:
    """Convert an image to an upright RGB JPEG whose long side is at most MAX_TRAINING_LONG_SIDE.

    Args:
        data: An encoded image in any supported format.

    Returns:
        The JPEG, which is `data` itself if that needs no conversion, and its (width, height).
    """
    decoded = decode_image(data, MAX_TRAINING_LONG_SIDE)
    image = decoded.image
    # Pillow resets `format` on any conversion, so "JPEG" also means that the file is upright and RGB.
    if image.format != "JPEG" or max(decoded.size) > MAX_TRAINING_LONG_SIDE:
        image.thumbnail((MAX_TRAINING_LONG_SIDE, MAX_TRAINING_LONG_SIDE))
        data = encode_image(image, "JPEG", quality=95, exif=b"", icc_profile=None)
    return data, image.size


def read_text(path: StoragePath) -> str:
    """Return the content of a UTF-8 text file."""
    try:
        return path.read().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise EgparseError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def read_lines(path: StoragePath) -> list[str]:
    """Return the lines of a UTF-8 text file, without surrounding whitespace."""
    return [line.strip() for line in read_text(path).strip().splitlines()]
