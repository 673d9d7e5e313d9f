import pyarrow as pa

from pipelines.exports.review import IMAGE_COLUMNS, MAX_QUEUE_ENTRIES, PRODUCT_COLUMNS, build_review_queues
from pipelines.tables.schema import IMAGES_SCHEMA, PRODUCTS_SCHEMA

UNMEASURED_IMAGE = {"status": "ok", "width": 600, "height": 800}
VALID_IMAGE = UNMEASURED_IMAGE | {
    "subject_x_min": 100, "subject_y_min": 50, "subject_x_max": 500, "subject_y_max": 750,
    "cropped_edges": "", "is_background_uniform": True, "person_count": 1,
}  # fmt: skip
VALID_PRODUCT = {
    "position": 0, "category": "Dresses", "feed_color": "Navy Blue", "label": "dress", "confidence": 0.9,
    "color_name": "blue", "category_match": "match", "category_score": 1.0,
}  # fmt: skip


def build_queues(images, products=None, default_image=VALID_IMAGE):
    """Build the queues from mappings of an id to the values that differ from a valid row."""
    image_rows = [default_image | {"image_id": name} | values for name, values in images.items()]
    product_rows = [
        VALID_PRODUCT | {"product_id": name, "image_id": "a"} | values
        for name, values in (products or {}).items()
    ]
    queues = build_review_queues(
        pa.Table.from_pylist(image_rows, IMAGES_SCHEMA).select(IMAGE_COLUMNS),
        pa.Table.from_pylist(product_rows, PRODUCTS_SCHEMA).select(PRODUCT_COLUMNS),
    )
    return {queue.key: queue for queue in queues}


def test_category_queue_is_ranked_capped_and_limited_to_main_images():
    products = {str(n): {"category_match": "mismatch", "category_score": 0.4 - n / 1000} for n in range(60)}
    products["detail"] = {"category_match": "mismatch", "category_score": 0.0, "position": 1}
    products |= {"unknown": {"category_match": "unknown", "category_score": None}, "valid": {}}
    queue = build_queues({"a": {}}, products)["wrong-category"]
    assert (queue.count, queue.checked_count) == (60, 61)
    assert [entry.product_id for entry in queue.entries] == [str(59 - n) for n in range(MAX_QUEUE_ENTRIES)]


def test_color_queue_ranks_similar_colors_last_and_skips_unknown_colors():
    products = {
        "similar": {"color_name": "black", "confidence": 1.0},
        "distant": {"color_name": "red", "confidence": 0.5},
        "valid": {},
        "multicolor": {"feed_color": "Multi"},
        "no color": {"feed_color": None},
        "no item": {"color_name": None},
        "wrong category": {"color_name": "red", "category_match": "mismatch"},
    }
    queue = build_queues({"a": {}}, products)["wrong-color"]
    assert [entry.product_id for entry in queue.entries] == ["distant", "similar"]
    assert queue.checked_count == 3


def test_image_checks_are_ranked_by_severity():
    images = {
        "valid": {},
        "half body": {"cropped_edges": "bottom"},
        "street": {"is_background_uniform": False},
        "small": {"subject_x_max": 200, "subject_y_max": 200},
        "cut product": {"cropped_edges": "bottom", "person_count": 0},
        "group": {"person_count": 2},
        "blank": {"subject_x_min": None, "subject_y_min": None},
        "broken": dict.fromkeys(VALID_IMAGE) | {"status": "failed", "error_kind": "corrupt"},
    }
    entries = build_queues(images)["image-checks"].entries
    assert [entry.image_id for entry in entries] == list(images)[:1:-1]
    assert entries[0].findings == ["Cannot be read", "Cause: corrupt"]


def test_image_checks_of_a_feed_cover_main_images_and_products_without_one():
    products = {
        "1": {},
        "2": {"image_id": "street", "position": 1},
        "3": {"image_id": None, "position": None},
    }
    queue = build_queues({"a": {}, "street": {"is_background_uniform": False}}, products)["image-checks"]
    assert [(entry.product_id, entry.findings) for entry in queue.entries] == [("3", ["No image"])]


def test_duplicate_queue_lists_the_largest_set_first():
    images = {name: {"content_hash": digit} for name, digit in zip("abcdef", "112223", strict=True)}
    entries = build_queues(images, {"SKU": {}})["duplicates"].entries
    expected = [["3 identical files", "c", "d", "e"], ["2 identical files", "SKU: a", "b"]]
    assert [entry.findings for entry in entries] == expected


def test_format_1_rows_are_reported_as_not_measured():
    queues = build_queues({"a": {}, "b": {}}, default_image=UNMEASURED_IMAGE)
    assert [queue.count for queue in queues.values()] == [0, 0, 0, 0]
    assert "no products" in queues["wrong-category"].summary
    for key in ("image-checks", "duplicates"):
        assert "Not measured, because an earlier release parsed them: 2 images" in queues[key].summary
