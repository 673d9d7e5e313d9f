"""How runs commit the `products` table. The content of a row is tested with `build_products`."""

import itertools
import shutil
from functools import partial

import pandas as pd
import pytest

from pipelines.storage.lease import LeaseLostError
from pipelines.tables.schema import PRODUCTS_SCHEMA
from tests.fixtures.crashes import run_with_crash_at
from tests.fixtures.datasets import make_jpeg, write_images
from tests.fixtures.tables import assert_tables_equal, read_table, read_table_files

# With `frequent_commits`, images 0 to 3 are in shard 0, and the others in shard 1.
FEED_ROWS = [
    *((f"00{index}", f"in/00{index}.jpg", "Dresses") for index in range(6)),
    ("shared", "in/005.jpg", "Shoes"),
    ("unlisted", "in/absent.jpg", "Dresses"),
    ("imageless", "", "Dresses"),
]


@pytest.fixture
def write_feed(tmp_path, frequent_commits):
    """A callable that writes (id, image, category) rows to the feed, and returns its path."""
    write_images(tmp_path / "in", range(7))

    def write_rows(rows):
        pd.DataFrame(rows, columns=["id", "image", "category"]).to_csv(tmp_path / "feed.csv", index=False)
        return tmp_path / "feed.csv"

    return write_rows


def replace_category(rows, product_id, category):
    return [(*row[:2], category) if row[0] == product_id else row for row in rows]


def list_rewritten_files(output, run):
    files_before = read_table_files(output)
    run()
    return [key for key, data in read_table_files(output).items() if data != files_before.get(key)]


def test_products_has_a_row_for_each_pair_and_the_summary_counts_them(run_parse, write_feed, tmp_path):
    summary = run_parse(write_feed(FEED_ROWS), tmp_path / "out")

    products = read_table(tmp_path / "out", "products").set_index("product_id")
    assert sorted(products.index) == sorted(row[0] for row in FEED_ROWS)
    assert set(products.image_id.dropna()) == set(read_table(tmp_path / "out", "images").image_id)
    assert products.position.dtype == "Int32"
    assert products.loc["imageless", ["image_id", "position", "label"]].isna().all()
    assert products.category_match["unlisted"] == "unknown"
    match_counts = products.category_match.value_counts()
    assert match_counts["mismatch"] > 0
    assert summary.format_results()[1] == (
        f"Products: 9, of which {match_counts['mismatch']} have a category mismatch and "
        f"{match_counts['unknown']} could not be checked."
    )
    run_row = read_table(tmp_path / "out", "runs").iloc[0]
    assert (run_row.product_count, run_row.mismatch_count) == (9, match_counts["mismatch"])


def test_only_files_whose_inputs_changed_are_rewritten(run_parse, write_feed, tmp_path):
    output = tmp_path / "out"
    rows = [row for row in FEED_ROWS if row[0] != "unlisted"]  # a missing image is retried on every run
    parse_feed = partial(run_parse, write_feed(rows), output)
    parse_feed()

    write_feed(reversed(rows))
    assert list_rewritten_files(output, parse_feed) == []

    write_feed(replace_category(rows, "004", "Zorbs"))
    assert list_rewritten_files(output, parse_feed) == [("products", "part-000001.parquet")]
    assert read_table(output, "products").category_match[4] == "unknown"

    (tmp_path / "vocabulary.csv").write_text("category,labels\nZorbs,shoe\n")
    summary = parse_feed(vocabulary=str(tmp_path / "vocabulary.csv"))
    assert read_table(output, "products").category_match[4] != "unknown"
    assert summary.format_results()[0].startswith("Updated the products with no inference")
    assert run_parse.job_count == 1

    parse_feed()
    (tmp_path / "in/000.jpg").write_bytes(make_jpeg(8))
    expected_files = [(table_name, "part-000000.parquet") for table_name in ("items", "images", "products")]
    assert list_rewritten_files(output, parse_feed) == expected_files


def test_products_is_emptied_when_the_source_is_no_longer_a_feed(run_parse, write_feed, tmp_path):
    run_parse(write_feed(FEED_ROWS), tmp_path / "out")
    summary = run_parse(tmp_path / "in", tmp_path / "out", allow_mass_removal=True)
    products = read_table(tmp_path / "out", "products")
    assert (len(products), list(products)) == (0, PRODUCTS_SCHEMA.names)
    assert summary.products is None


def test_products_is_consistent_after_a_crash_at_any_file(run_parse, write_feed, write_hook, tmp_path):
    run_parse(write_feed(FEED_ROWS[1:]), tmp_path / "outdated")
    for checkpoint_file in tmp_path.glob("outdated/_models/*"):
        checkpoint_file.write_bytes(b"")  # `run_parse` caches its parser, so the file only has to exist
    # One image is removed, one is added, and the text of one product changes.
    feed = write_feed([*replace_category(FEED_ROWS[2:], "005", "Bags"), ("006", "in/006.jpg", "Dresses")])
    run_parse(feed, tmp_path / "expected")

    for crash_index in itertools.count():
        output = shutil.copytree(tmp_path / "outdated", tmp_path / f"out{crash_index}")
        if not run_with_crash_at(crash_index, write_hook, partial(run_parse, feed, output), ".parquet"):
            break
        products = read_table(output, "products")
        assert products.product_id.is_unique
        assert set(products.image_id.dropna()) <= set(read_table(output, "images").image_id)
        run_parse(feed, output)
        assert_tables_equal(output, tmp_path / "expected")
        assert "running" not in read_table(output, "runs").outcome.tolist()
    assert crash_index >= 9


def test_delayed_write_of_a_stalled_run_cannot_replace_products(run_parse, write_feed, write_hook, tmp_path):
    def run_successor(path):
        """Restore the feed, so that the successor has nothing to change in the file."""
        if "/products/" in path.url:
            write_hook.callback = None
            run_parse(write_feed(FEED_ROWS), tmp_path / "out")

    run_parse(write_feed(FEED_ROWS), tmp_path / "out")
    expected_products = read_table(tmp_path / "out", "products")
    write_hook.callback = run_successor
    with pytest.raises(LeaseLostError):
        run_parse(write_feed(replace_category(FEED_ROWS, "000", "Bags")), tmp_path / "out")
    pd.testing.assert_frame_equal(read_table(tmp_path / "out", "products"), expected_products)
    assert read_table(tmp_path / "out", "runs").outcome.tolist() == ["succeeded", "interrupted", "succeeded"]
