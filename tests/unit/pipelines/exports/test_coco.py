import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from pipelines.exports.export import export_tables
from pipelines.exports.selection import RowSelection
from pipelines.progress import NullProgressReporter
from tests.fixtures.tables import read_table


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_pycocotools_loads_and_evaluates_the_export(output, tmp_path):
    export_tables(output, str(tmp_path / "coco"), "coco", RowSelection(), NullProgressReporter())
    dataset = COCO(tmp_path / "coco/annotations.json")
    assert len(dataset.imgs) == 5
    assert len(dataset.anns) == len(read_table(output, "items"))

    predictions = dataset.loadRes([dict(annotation) for annotation in dataset.anns.values()])
    evaluation = COCOeval(dataset, predictions, "segm")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    assert evaluation.stats[0] == pytest.approx(1)


def test_empty_catalog_exports_no_annotations(empty_output, tmp_path):
    export_tables(empty_output, str(tmp_path / "coco.json"), "coco", RowSelection(), NullProgressReporter())
    assert COCO(tmp_path / "coco.json").anns == {}
