import pyarrow as pa
import pytest

from egmodel.classes import is_garment
from pipelines.products import matching
from pipelines.products.matching import build_products
from pipelines.products.vocabulary import Vocabulary
from pipelines.tables.schema import ITEMS_SCHEMA, PRODUCTS_SCHEMA

# Each item is (label, area_frac, y_top, y_bottom, color_name).
HEAD = ("hair", 0.02, 0.02, 0.15, "brown")
IMAGES = {
    "upper": [HEAD, ("t-shirt", 0.2, 0.2, 0.75, "red"), ("jeans", 0.1, 0.75, 1.0, "blue")],
    "lower": [
        ("t-shirt", 0.1, 0.0, 0.2, "red"),
        ("pants", 0.2, 0.2, 0.9, "black"),
        ("shoe", 0.02, 0.9, 0.97, "white"),
    ],
    "full": [
        HEAD,
        ("t-shirt", 0.1, 0.15, 0.5, "red"),
        ("jeans", 0.1, 0.5, 0.9, "blue"),
        ("shoe", 0.01, 0.9, 0.97, "white"),
    ],
    "split": [
        ("jeans", 0.2, 0.1, 0.5, "black"),
        ("pants", 0.15, 0.5, 0.7, "blue"),
        ("legging", 0.15, 0.7, 0.9, "blue"),
    ],
    "hat": [("hat", 0.3, 0.2, 0.8, "red")],
    "boots": [("boots", 0.3, 0.2, 0.8, "red")],
    "custom": [("dirndl", 0.3, 0.2, 0.8, "red")],
}
FEED_SCHEMA = pa.schema(list(PRODUCTS_SCHEMA)[:6])
VOCABULARY = Vocabulary()


def make_items():
    rows = [
        {
            "image_id": image_id,
            "label": label,
            "is_garment": is_garment(label),
            "confidence": 0.95,
            "area_frac": area,
            "area_share": area / sum(item[1] for item in items),
            "y_top": y_top,
            "y_center": (y_top + y_bottom) / 2,
            "y_bottom": y_bottom,
            "color_name": color,
            "color_hex": f"#{color}",
        }
        for image_id, items in IMAGES.items()
        for label, area, y_top, y_bottom, color in items
    ]
    return pa.Table.from_pylist(rows, ITEMS_SCHEMA).drop_columns("mask")


def build_rows(cases, items=None, vocabulary=VOCABULARY):
    rows = [{"image_id": case[0], "category": case[1], "title": case[2]} for case in cases]
    items = make_items() if items is None else items
    products = build_products(pa.Table.from_pylist(rows, FEED_SCHEMA), items, vocabulary, pa.array(["empty"]))
    assert products.schema == PRODUCTS_SCHEMA
    return products.to_pylist()


# (image_id, category, title, expected category_match, expected label)
CASES = [
    ("upper", "Tees", None, "match", "t-shirt"),
    ("upper", "Shirts", None, "match", "t-shirt"),
    ("upper", "Jeans", None, "mismatch", "t-shirt"),
    ("upper", "Jeans", "Slim Jeans", "mismatch", "t-shirt"),
    ("upper", "Jackets", None, "mismatch", "t-shirt"),
    ("upper", "Watches", None, "mismatch", "t-shirt"),
    ("upper", "Tees", "Slim Jeans", "match", "t-shirt"),
    ("upper", "Spring", None, "unknown", "t-shirt"),
    ("lower", "Trousers", None, "match", "pants"),
    ("lower", "Tees", None, "mismatch", "pants"),
    ("lower", None, None, "unknown", "pants"),
    ("full", "Jeans", None, "match", "jeans"),
    ("full", "Tees", None, "match", "t-shirt"),
    ("full", "Jeans", "Red Tee", "mismatch", "t-shirt"),
    ("full", None, "Slim Jeans", "unknown", "jeans"),
    ("hat", "Belts", None, "mismatch", "hat"),
    ("boots", "Shoes", None, "match", "boots"),
    ("boots", "Hats", None, "mismatch", "boots"),
    ("custom", "Dresses", None, "unknown", "dirndl"),
    ("empty", "Watches", None, "match", None),
    ("empty", "Jeans", None, "mismatch", None),
    ("failed", "Jeans", None, "unknown", None),
    ("failed", "Watches", None, "unknown", None),
    (None, "Jeans", None, "unknown", None),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_product_has_expected_category_match_and_label(case):
    (row,) = build_rows([case])
    assert (row["category_match"], row["label"]) == case[3:]
    if row["category_match"] == "unknown":
        assert row["category_score"] is None
    else:
        assert 0 <= row["category_score"] <= 1
        assert (row["category_score"] >= 0.5) == (row["category_match"] == "match")


def test_row_depends_only_on_its_own_image(monkeypatch):
    monkeypatch.setattr(matching, "ROWS_PER_BATCH", 5)
    items = make_items()
    for case, row in zip(CASES, build_rows(CASES), strict=True):
        own_items = items.filter([image_id == case[0] for image_id in items["image_id"].to_pylist()])
        (single_row,) = build_rows([case], own_items)
        assert single_row.pop("item_labels") == row.pop("item_labels")
        assert single_row == pytest.approx(row)


def test_split_garment_is_measured_as_one_product():
    (row,) = build_rows([("split", "Jeans", None)])
    assert row["item_labels"] == ["jeans", "legging", "pants"]
    assert (row["label"], row["label_group"], row["color_name"]) == ("jeans", "bottom", "blue")
    measures = [row[name] for name in ("area_frac", "y_top", "y_center", "y_bottom")]
    assert measures == pytest.approx([0.5, 0.1, 0.54, 0.9])


def test_user_term_enables_check_of_custom_class():
    vocabulary = Vocabulary({"Trachten": frozenset({"dirndl"})})
    rows = build_rows([("custom", "Trachten", None), ("custom", "Shoes", None)], vocabulary=vocabulary)
    assert [row["category_match"] for row in rows] == ["match", "mismatch"]


def test_empty_feed_gives_empty_table():
    assert build_rows([]) == []
