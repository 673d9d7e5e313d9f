import pytest

from egmodel.classes import BODY_CLASSES, CFPD_CLASSES
from egmodel.errors import EgparseError
from pipelines.datasets.base import SegmentationDataset
from pipelines.training.config import TeacherConfig, TrainConfig
from pipelines.training.weak_labels import load_weak_labels
from tests.fixtures.datasets import make_jpeg, write_images

DATASET = SegmentationDataset(format_name="directory", classes=CFPD_CLASSES, records=[])
FEED = """id,image,category
1,000.jpg,Women/Jeans
2,001.jpg,Watches
3,002.jpg,Zorbs
4,003.jpg,Dresses
5,003.jpg,Handbags
6,missing.jpg,Jeans
7,,Jeans
"""


def get_names(indices):
    return {CFPD_CLASSES[index] for index in indices}


@pytest.fixture
def feed(tmp_path):
    write_images(tmp_path / "media", range(4))
    (tmp_path / "feed.csv").write_text(FEED)
    return str(tmp_path / "feed.csv")


def test_feed_categories_become_items_and_skipped_products_are_counted(tmp_path, feed, caplog):
    labels = load_weak_labels(DATASET, TeacherConfig(feed=feed, base_url=str(tmp_path / "media")))
    jeans, watch, outfit = labels.annotations
    (jeans_item,) = jeans.items
    assert "jeans" in get_names(jeans_item)
    assert get_names(jeans.other_classes) >= {*BODY_CLASSES, "t-shirt", "coat", "shoe", "belt", "bag"}
    assert get_names(jeans.other_classes).isdisjoint({"pants", "legging", "shorts", "skirt", "dress"})
    assert (watch.items, watch.other_classes) == ((), ())
    assert list(map(get_names, outfit.items)) == [{"bag"}, {"dress"}]
    assert get_names(outfit.other_classes) & {"legging", "blouse", "skirt", "coat"} == {"legging", "coat"}
    assert labels.counts == {
        "feed images": 3,
        "feed products skipped for an unknown category": 1,
        "feed images skipped as unreadable": 1,
    }
    assert "'Zorbs'" in caplog.text


def test_vocabulary_maps_an_unknown_category(tmp_path, feed):
    (tmp_path / "terms.csv").write_text("category,labels\nzorb,hat\n")
    config = TeacherConfig(
        feed=feed, base_url=str(tmp_path / "media"), vocabulary=str(tmp_path / "terms.csv")
    )
    annotation = load_weak_labels(DATASET, config).annotations[2]
    assert list(map(get_names, annotation.items)) == [{"hat"}]
    assert get_names(annotation.other_classes) >= {"belt", "scarf"}


def test_feed_with_a_wrong_base_url_is_rejected(feed):
    with pytest.raises(EgparseError, match=r"4 of the 4 images .* Check --base-url"):
        load_weak_labels(DATASET, TeacherConfig(feed=feed))


def test_boxes_are_fractions_of_the_original_size_and_must_fit_it(tmp_path):
    (tmp_path / "a.jpg").write_bytes(make_jpeg(0, (200, 1600)))  # downscaled for training
    boxes = tmp_path / "boxes.csv"
    boxes.write_text("uri,tag,x_min,y_min,x_max,y_max\na.jpg,coat,50,400,200,800\n")
    (annotation,) = load_weak_labels(DATASET, TeacherConfig(boxes=str(boxes))).annotations
    assert annotation.boxes == ((0.25, 0.25, 1, 0.5),)
    boxes.write_text("uri,tag,x_min,y_min,x_max,y_max\na.jpg,coat,50,400,300,800\n")
    with pytest.raises(EgparseError, match=r"a\.jpg is 200x1600, but has the box \(50, 400, 300, 800\)"):
        load_weak_labels(DATASET, TeacherConfig(boxes=str(boxes)))


def test_negatives_have_no_items(tmp_path):
    config = TeacherConfig(negatives=str(tmp_path))
    (tmp_path / "notes.txt").touch()
    with pytest.raises(EgparseError, match="contains no images"):
        load_weak_labels(DATASET, config)
    write_images(tmp_path / "scenes", [0])
    (annotation,) = load_weak_labels(DATASET, config).annotations
    assert (annotation.id, annotation.items) == ("negatives/scenes/000.jpg", ())


@pytest.mark.parametrize("option", ["tags", "feed", "boxes", "negatives"])
def test_each_source_enables_the_teacher(option):
    assert TrainConfig("dataset", "registry", **{option: "path"}).uses_pseudo_labels
