"""The Colorful Fashion Parsing Dataset (Liu et al., 2014), as its authors distribute it."""

import posixpath
from functools import partial

import h5py
import numpy as np

from egmodel.errors import EgparseError
from pipelines.datasets.base import DatasetFiles, SampleRecord, SegmentationDataset

# The original distribution uses the misspelled name.
MARKER_FILENAMES = ("fashon_parsing_data.mat", "fashion_parsing_data.mat")


def read_dataset(files: DatasetFiles, marker_filename: str) -> SegmentationDataset:
    """Index a CFPD directory.

    Args:
        files: The dataset directory, which contains `image/`.
        marker_filename: The MATLAB 7.3 (HDF5) file with the class names and all annotations.

    Returns:
        The dataset, with its records in the order of the annotation file.
    """
    path = files.root / marker_filename
    try:
        # HDF5 crashes at interpreter exit if it still references a Python file object, such as a BytesIO.
        mat_file = h5py.File.in_memory(path.read())
        name_references = mat_file["all_category_name"][:].ravel()
        item_classes = [_decode_string(mat_file[reference]).lower() for reference in name_references[1:]]
        groups = [mat_file[reference] for reference in mat_file["fashion_dataset"][:].ravel()]
        image_names = [_decode_string(group["img_name"]) for group in groups]
    except (OSError, KeyError) as error:
        raise EgparseError(f"{path} is not CFPD's MATLAB 7.3 file ({error}). Download it again.") from None
    records = [
        SampleRecord(
            id=posixpath.splitext(image_name)[0],
            image_path=files.root / "image" / image_name,
            mask_name=f"{path} (the record of {image_name})",
            read_mask=partial(_read_mask, mat_file, group),
        )
        for image_name, group in zip(image_names, groups, strict=True)
    ]
    return SegmentationDataset(format_name="CFPD", classes=("background", *item_classes), records=records)


def _decode_string(characters: h5py.Dataset) -> str:
    """Decode a MATLAB character array, which holds UTF-16 code units."""
    return characters[:].astype("<u2").tobytes().decode("utf-16-le")


def _read_mask(_mat_file: h5py.File, group: h5py.Group) -> np.ndarray:
    """Look up the class of each pixel's superpixel. The reference `_mat_file` keeps `group` open."""
    superpixel_indices = group["segmentation"][:].T.astype(np.intp)  # (height, width), zero-based
    superpixel_classes = group["category_label"][:].ravel().astype(np.int16) - 1  # stored one-based
    return superpixel_classes[superpixel_indices]
