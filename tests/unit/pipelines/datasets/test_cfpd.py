import zipfile

import numpy as np
import pytest

from egmodel.classes import CFPD_CLASSES
from egmodel.errors import EgparseError
from pipelines.datasets.factory import open_dataset
from tests.fixtures.datasets import make_cfpd_zip
from tests.fixtures.processes import run_command
from tests.unit.pipelines.datasets.masks import read_masks


def test_masks_are_exact_from_archive_and_from_directory(tmp_path):
    data, expected = make_cfpd_zip([7, 1203, 45])
    archive = tmp_path / "cfpd.zip"
    archive.write_bytes(data)
    zipfile.ZipFile(archive).extractall(tmp_path / "extracted")
    for path in (archive, tmp_path / "extracted", tmp_path / "extracted/tmm_dataset_sharing"):
        np.testing.assert_equal(read_masks(path, for_training=True), expected)
    with open_dataset(str(archive)) as dataset:
        assert dataset.classes == CFPD_CLASSES
        assert [record.id for record in dataset.records] == ["7", "1203", "45"]


def test_process_exits_cleanly_with_live_dataset_reference(tmp_path):
    """The process of a Prefect flow run exits without freeing the dataset."""
    data, _ = make_cfpd_zip([1])
    (tmp_path / "cfpd.zip").write_bytes(data)
    program = (
        "import ctypes\n"
        "from pipelines.datasets.factory import open_dataset\n"
        "with open_dataset('cfpd.zip') as dataset:\n"
        "    ctypes.pythonapi.Py_IncRef(ctypes.py_object(dataset))\n"
    )
    assert run_command("python", "-c", program, cwd=tmp_path, check=False).returncode == 0


@pytest.mark.parametrize("content", [b"", b"MATLAB 5.0 MAT-file"])
def test_corrupt_annotation_file_is_named_in_error(tmp_path, content):
    (tmp_path / "fashon_parsing_data.mat").write_bytes(content)
    with pytest.raises(EgparseError, match=r"fashon_parsing_data\.mat is not CFPD's"):
        read_masks(tmp_path)
