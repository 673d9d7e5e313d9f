"""Format detection: a dataset is recognized by a marker file at or directly below its root, or is COCO."""

import io
import logging
import posixpath
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from egmodel.classes import CFPD_CLASSES
from egmodel.errors import EgparseError
from pipelines.datasets import ccp, cfpd, coco, cvat, directory
from pipelines.datasets.base import DatasetFiles, SegmentationDataset, raise_dataset_errors
from pipelines.datasets.splits import assign_splits
from pipelines.storage import StoragePath, resolve_path

logger = logging.getLogger(__name__)

# Each module defines MARKER_FILENAMES and read_dataset(files, marker_filename).
FORMAT_MODULES = (cfpd, ccp, directory, cvat)
_READERS_BY_MARKER = {
    filename: module.read_dataset for module in FORMAT_MODULES for filename in module.MARKER_FILENAMES
}


@contextmanager
def open_dataset(url: str, images_url: str | None = None) -> Iterator[SegmentationDataset]:
    """Detect the format of a dataset, index it and assign its splits.

    Args:
        url: A directory, a zip archive or a COCO JSON file, as a path or an fsspec URL.
        images_url: The directory of the images of a COCO or CVAT export that does not contain them.

    Yields:
        The dataset, in which a CFPD class has CFPD's spelling. Its files are readable until the `with`
        block ends.

    Raises:
        EgparseError: `url` contains no dataset or several, or the dataset's index files are invalid.
    """
    with _extract_if_archive(resolve_path(url)) as path:
        files, dataset = _read_dataset(path, url, images_url)
        if not dataset.records:
            raise_dataset_errors(dataset.validation_errors)
        splits = assign_splits(files, {record.id for record in dataset.records}, dataset.splits)
        logger.info("Opened %s: format %s, %d masks", url, dataset.format_name, len(dataset.records))
        yield replace(dataset, splits=splits).match_classes(CFPD_CLASSES)


def _read_dataset(
    path: StoragePath, url: str, images_url: str | None
) -> tuple[DatasetFiles, SegmentationDataset]:
    external_images = DatasetFiles.list_directory(resolve_path(images_url)) if images_url else None
    if path.url.lower().endswith(".json"):
        # In COCO's layout, the images are beside the directory `annotations`.
        root_url = posixpath.dirname(path.url).removesuffix("/annotations")
        files = replace(DatasetFiles.list_directory(resolve_path(root_url)), external_images=external_images)
        return files, coco.read_dataset(files, [path.url.removeprefix(root_url).lstrip("/")])

    files = replace(DatasetFiles.list_directory(path), external_images=external_images)
    markers = _list_markers(files.filenames)
    if not markers and (annotation_filenames := coco.list_annotation_files(files.filenames)):
        return files, coco.read_dataset(files, annotation_filenames)
    if len({posixpath.dirname(name) for name in markers}) != 1:
        raise EgparseError(
            f"{url} does not contain exactly one dataset. Pass CFPD (its zip or directory), CCP, a COCO or "
            "CVAT segmentation mask export, or a directory with images/, masks/ and labels.txt."
        )
    subdirectory, marker_filename = posixpath.split(markers[0])
    if subdirectory:
        prefix = f"{subdirectory}/"
        filenames = [name.removeprefix(prefix) for name in files.filenames if name.startswith(prefix)]
        files = DatasetFiles(path / subdirectory, filenames, external_images)
    return files, _READERS_BY_MARKER[marker_filename](files, marker_filename)


@contextmanager
def _extract_if_archive(path: StoragePath) -> Iterator[StoragePath]:
    """Yield a temporary directory with the content of a zip archive, or any other `path` unchanged."""
    if not path.url.lower().endswith(".zip"):
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="egparse-") as temporary_directory:
        try:
            zipfile.ZipFile(io.BytesIO(path.read())).extractall(temporary_directory)
        except zipfile.BadZipFile as error:
            raise EgparseError(f"{path} is not a valid zip archive ({error}). Download it again.") from None
        yield resolve_path(temporary_directory)


def _list_markers(filenames: list[str]) -> list[str]:
    """Return the marker files of the root, or else of its subdirectories, in the order of FORMAT_MODULES."""
    markers = [
        name for marker in _READERS_BY_MARKER for name in filenames if posixpath.basename(name) == marker
    ]
    return [name for name in markers if "/" not in name] or [name for name in markers if name.count("/") == 1]
