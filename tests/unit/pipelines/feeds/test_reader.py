import csv
import gzip
import io
from pathlib import Path

import openpyxl
import pandas as pd
import pytest

from egmodel.errors import EgparseError
from pipelines.feeds.reader import FeedOptions, read_feed
from pipelines.parsing.listing import list_source_images
from pipelines.storage import resolve_path
from pipelines.tabular import files

FIXTURES = Path(__file__).parents[3] / "fixtures/feeds"
SHOPIFY_TEE = ("Harbor Tee", "Apparel & Accessories > Clothing > Clothing Tops > T-Shirts")
WOOCOMMERCE_COATS = "Clothing, Clothing > Coats"
MAGENTO_TANKS = (
    "Default Category/Women/Tops/Bras & Tanks,Default Category/Promotions/Women Sale,Default Category"
)
GOOGLE_JEANS = ('Slim 32" Jeans', "Men > Jeans", "Indigo")
GOOGLE_ROWS = [
    ("A1", "https://img.shop.test/w_400,h_600/a1.jpg", 0, *GOOGLE_JEANS),
    ("A1", "https://img.shop.test/a1-b.jpg", 1, *GOOGLE_JEANS),
    ("A1", "https://img.shop.test/a1-c", 2, *GOOGLE_JEANS),
    ("B2", "https://img.shop.test/b2.jpg", 0, "Salt & Sand Loafer", "Shoes", None),
]
EXPECTED_ROWS = {
    "shopify.csv": [
        ("harbor-tee", "https://cdn.shop.test/tee-navy.jpg?v=17", 0, *SHOPIFY_TEE, "Navy"),
        ("harbor-tee", "https://cdn.shop.test/tee-back.jpg?v=17", 1, *SHOPIFY_TEE, None),
        ("harbor-tee", "https://cdn.shop.test/tee-red.jpg?v=17", 2, *SHOPIFY_TEE, "Red"),
        ("cafe-skirt", "https://cdn.shop.test/skirt.jpg", 0, "Café Skirt", "Skirts", "Green"),
        ("cafe-skirt", "https://cdn.shop.test/skirt-side.jpg", 1, "Café Skirt", "Skirts", "Green"),
        ("gift-card", None, None, "Gift Card", None, None),
    ],
    "woocommerce.csv": [
        ("parka", "https://shop.test/up/parka.jpg", 0, "Tundra Parka", WOOCOMMERCE_COATS, "Olive, Red"),
        ("parka", "https://shop.test/up/parka-red.jpg", 1, "Tundra Parka", WOOCOMMERCE_COATS, "Olive, Red"),
        (
            "parka-red",
            "https://shop.test/up/parka-red.jpg",
            0,
            "Tundra Parka - Red",
            WOOCOMMERCE_COATS,
            "Red",
        ),
        ("33", "https://shop.test/up/parka.jpg", 0, "Tundra Parka - Olive", WOOCOMMERCE_COATS, "Olive"),
        ("007", None, None, "Voucher", "Uncategorized", None),
    ],
    "magento.csv": [
        ("TK1-S-Teal", "/t/k/tk1-teal.jpg", 0, "Dune Tank-S-Teal", MAGENTO_TANKS, "Teal"),
        ("TK1-S-Teal", "/t/k/tk1-teal_back.jpg", 1, "Dune Tank-S-Teal", MAGENTO_TANKS, "Teal"),
        ("TK1-M-Teal", "/t/k/tk1-teal.jpg", 0, "Dune Tank-M-Teal", MAGENTO_TANKS, "Teal"),
        ("TK1", "/t/k/tk1-teal.jpg", 0, "Dune Tank", MAGENTO_TANKS, None),
        ("24-W9", None, None, "Lap Watch", "Default Category/Gear/Watches", None),
    ],
    "google.tsv": GOOGLE_ROWS,
    "google.xml": GOOGLE_ROWS,
    "plain.csv": [
        ("1528", "images/1528.jpg", 0, "Fleece Jacket", "Jackets", "Black"),
        ("1529", "images/1529.jpg", 0, "Écru Shirt", "Shirts", "Off White"),
        ("1529", "images/1528.jpg", 1, "Écru Shirt", "Shirts", "Off White"),
        ("1530", None, None, "Steel Watch", "Watches", None),
    ],
}
TABULAR_FIXTURES = [name for name in EXPECTED_ROWS if not name.endswith(".xml")]


def read(file, base_url="/media", **options):
    return read_feed(resolve_path(file), FeedOptions(base_url=base_url, **options))


def read_rows(file, **options):
    return [tuple(row.values()) for row in read(file, **options).rows.to_pylist()]


def write_file(directory, name, content):
    (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return directory / name


def format_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def format_xlsx(rows):
    workbook = openpyxl.Workbook()
    sheet = workbook.create_sheet("Products")  # The first sheet stays empty.
    for row in rows:
        sheet.append([int(cell) if cell.isdigit() and cell[0] != "0" else cell or None for cell in row])
    data = io.BytesIO()
    workbook.save(data)
    return data.getvalue()


SAVED_FORMS = {
    "semicolons.csv": lambda rows: "\ufeffsep=;\r\n" + format_csv(rows, delimiter=";"),
    "tabs.txt": lambda rows: format_csv([["Export"], [], *rows, [""] * 3], delimiter="\t"),
    "quoted.CSV": lambda rows: format_csv([[*row, ""] for row in rows], quoting=csv.QUOTE_ALL),
    "upper.csv": lambda rows: format_csv([[name.upper() for name in rows[0]], *rows[1:]]),
    "packed.csv.gz": lambda rows: gzip.compress(format_csv(rows).encode()),
    "book.xlsx": format_xlsx,
    "table.parquet": lambda rows: pd.DataFrame(rows[1:], columns=rows[0]).to_parquet(),
}


def load_fixture_cells(name):
    with (FIXTURES / name).open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file, delimiter="\t" if name.endswith(".tsv") else ","))


@pytest.mark.parametrize("name", EXPECTED_ROWS)
def test_export_gives_expected_rows_and_distinct_images(name):
    assert read_rows(FIXTURES / name) == EXPECTED_ROWS[name]
    expected_image_ids = {row[1] for row in EXPECTED_ROWS[name]} - {None}
    assert sorted(read(FIXTURES / name).images["image_id"].to_pylist()) == sorted(expected_image_ids)


@pytest.mark.parametrize("form", SAVED_FORMS)
@pytest.mark.parametrize("name", TABULAR_FIXTURES)
def test_saved_form_gives_same_rows(tmp_path, monkeypatch, name, form):
    monkeypatch.setattr(files, "ROWS_PER_BATCH", 2)
    file = write_file(tmp_path, form, SAVED_FORMS[form](load_fixture_cells(name)))
    assert read_rows(file) == EXPECTED_ROWS[name]


@pytest.mark.parametrize("name", TABULAR_FIXTURES)
def test_header_without_rows_gives_empty_feed(tmp_path, name):
    assert read_rows(write_file(tmp_path, "feed.csv", format_csv(load_fixture_cells(name)[:1]))) == []


@pytest.mark.parametrize("base_url", ["https://shop.test/media/", "s3://shop/media", "/srv/media"])
def test_base_url_resolves_paths_with_leading_slash(base_url):
    uris = read(FIXTURES / "magento.csv", base_url).images["uri"].to_pylist()
    assert uris[0] == f"{base_url.rstrip('/')}/t/k/tk1-teal.jpg"


def test_magento_export_without_base_url_raises_error():
    with pytest.raises(EgparseError, match="Pass --base-url"):
        read(FIXTURES / "magento.csv", None)


def test_listing_has_one_image_for_two_spellings_of_a_path(tmp_path):
    write_file(tmp_path, "a.jpg", b"x")
    file = write_file(tmp_path, "feed.csv", "sku,image\n1,a.jpg\n2,./a.jpg\n,b.jpg\n")
    listing = list_source_images(resolve_path(file), resolve_path(tmp_path / "out"))
    assert listing.images["uri"].to_pylist() == [f"{tmp_path}/a.jpg", f"{tmp_path}/b.jpg"]
    assert listing.images["source_version"].is_valid().to_pylist() == [True, False]
    assert listing.feed_rows["product_id"].to_pylist() == ["1", "2", "2"]
    assert listing.feed_rows["image_id"].to_pylist() == ["a.jpg", "a.jpg", "b.jpg"]


def test_column_options_read_any_table(tmp_path):
    file = write_file(tmp_path, "feed.csv", "Nr.;Bild 2;Bild;Text;Gruppe;Farbe\n7;b.jpg;a.jpg;Rock;Röcke;Rot")
    options = {"title_column": "Text", "category_column": "Gruppe", "color_column": "Farbe"}
    assert read_rows(file, id_column="Nr.", image_column="Bild, Bild 2", **options) == [
        ("7", "a.jpg", 0, "Rock", "Röcke", "Rot"),
        ("7", "b.jpg", 1, "Rock", "Röcke", "Rot"),
    ]
    with pytest.raises(EgparseError, match="no column 'titel'"):
        read(file, id_column="Nr.", image_column="Bild", title_column="Titel")


def test_table_with_uri_is_manifest_unless_a_column_is_named(tmp_path):
    file = write_file(tmp_path, "feed.csv", "sku,uri,image\n1,a.jpg,b.jpg")
    assert read(file) is None
    assert read_rows(file, image_column="uri") == [("1", "a.jpg", 0, None, None, None)]


def test_ids_written_as_floats_are_integers(tmp_path):
    for ids, expected_ids in [(("7.0", "80.0"), ["7", "80"]), (("7.0", "7.1"), ["7.0", "7.1"])]:
        file = write_file(tmp_path, "feed.csv", "id,image\n{},a.jpg\n{},b.jpg".format(*ids))
        assert read(file).rows["product_id"].to_pylist() == expected_ids


def test_atom_feed_prefers_google_id(tmp_path):
    entry = "<entry><id>urn:1</id><g:id>A</g:id><g:image_link>a.jpg</g:image_link></entry>"
    file = write_file(tmp_path, "feed.xml.gz", gzip.compress(f"<feed>{entry}</feed>".encode()))
    assert read_rows(file) == [("A", "a.jpg", 0, None, None, None)]


INVALID_FEEDS = {
    "columns.csv": ("a,b\n1,2", "--id-column and --image-column"),
    "no_id.csv": ("id,image,title\n1,a.jpg,Tee\n,b.jpg,Cap", "data row 2 .* has no product id"),
    "rounded.csv": ("id,image\n4.00638E+12,a.jpg", "rounded the product id"),
    "repeated.csv": ("id,image,title,Title\n1,a.jpg,b,c", "several columns named title"),
    "cells.csv": ("id,image\n1,a.jpg,b.jpg", "more cells"),
    "quote.csv": ('id,image\n1,"a.jpg\n2,b.jpg', "line 3: unexpected end"),
    "encoding.csv": ("id,image\né,a.jpg".encode("cp1252"), "UTF-8"),
    "secret.csv": ("id,image\n1,https://user:secret@shop.test/a.jpg", "password or signature"),
    "truncated.csv.gz": (gzip.compress(b"id,image\n1,a.jpg")[:-9], "Cannot read"),
    "text.xlsx": ("id,image", "Cannot read"),
    "entities.xml": ('<!DOCTYPE rss [<!ENTITY a "aa">]><rss>&a;</rss>', "DOCTYPE"),
    "truncated.xml": ("<rss><item><g:id>1</g:id></item>", "invalid XML"),
    "other.xml": ("<html></html>", "has no <item>"),
    "large_item.xml": (f"<rss><item><title>{'a' * 5_000_000}", "within 4 MiB"),
}


@pytest.mark.parametrize("name", INVALID_FEEDS)
def test_invalid_feed_raises_error_with_cause(tmp_path, name):
    content, expected_message = INVALID_FEEDS[name]
    with pytest.raises(EgparseError, match=expected_message):
        read(write_file(tmp_path, name, content))


@pytest.mark.parametrize(("name", "encode"), [("feed.xml", bytes), ("feed.xml.gz", gzip.compress)])
def test_xml_above_size_limit_is_rejected(tmp_path, monkeypatch, name, encode):
    monkeypatch.setattr(files, "MAX_XML_BYTES", 800)
    with pytest.raises(EgparseError, match="exceeds the limit"):
        read(write_file(tmp_path, name, encode((FIXTURES / "google.xml").read_bytes())))
