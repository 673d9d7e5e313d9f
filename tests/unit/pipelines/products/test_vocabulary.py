import pyarrow as pa
import pytest

from egmodel.errors import EgparseError
from egmodel.postprocessing.colors import COLOR_NAMES
from pipelines.products import terms
from pipelines.products.colors import get_color_name
from pipelines.products.vocabulary import GARMENT_LABELS, get_category_labels, load_vocabulary


@pytest.mark.parametrize(
    ("category", "expected_labels"),
    [
        ("DRESSES", "dress"),
        ("Men's dress shoes", "shoe"),
        ("Shirt Dress", "dress"),
        ("T-Shirts", "t-shirt"),
        ("Scarves", "scarf"),
        ("Men/Tops/Hoodies & Sweatshirts", "sweater coat"),
        ("Men/Tops/Jackets", "blazer coat"),
        ("Shirts > Short Sleeve", "blouse"),
        ("Shoes > Dress", "dress shoe"),
        ("Jeans > Boot Cut", "jeans"),
        ("Apparel & Accessories > Shoes", "shoe"),
        ("Hats &amp; Belts", "hat belt"),
        ("Tops, Tops > Tees", "t-shirt"),
        ("Shop/Women/Tops/Bras & Tanks,Shop/Promotions/Pants,Shop", "t-shirt blouse"),
        ("Shop/Promotions/Pants,Shop/Collections/Eco", "pants"),
        ("Socks for Boots", "socks"),
        ("Gear/Watches", ""),
        ("Sleeping Bags", ""),
        ("Shoes > Accessories", None),
        ("Watches & Sunglasses", None),
        ("Top Rated", None),
        ("Default Category", None),
        (None, None),
    ],
)
def test_category_gives_expected_labels(category, expected_labels):
    expected = None if expected_labels is None else set(expected_labels.split())
    assert get_category_labels(category) == expected


def test_every_clothing_term_gives_garment_labels():
    for text in terms.CLOTHING_TERMS.values():
        for term in terms.split_terms(text):
            assert set() < get_category_labels(term) <= set(GARMENT_LABELS), term


def test_titles_share_patterns():
    titles = ["Acme Blue T-Shirt", None, "Fjell Kids Red T-shirt", "Hoodie with Belt", "Polo Club Cap"]
    labels, indices = load_vocabulary().match_titles(pa.array(titles))
    expected = [{"t-shirt"}, None, {"t-shirt"}, {"sweater", "coat"}, {"hat"}]
    assert [labels[index] for index in indices.to_pylist()] == expected
    assert indices[0] == indices[2]


def test_user_file_extends_and_overrides_terms(tmp_path):
    file = tmp_path / "terms.csv"
    file.write_text("Category;Labels\nRöcke;Skirt\nJacke;outerwear|sweater\nKids/Tops;unknown\nCaps;none\n")
    vocabulary = load_vocabulary(str(file))
    assert vocabulary.get_category_labels("Damen > RÖCKE") == {"skirt"}
    assert vocabulary.get_category_labels("Ro\u0308cke") == {"skirt"}
    labels, _ = vocabulary.match_titles(pa.array(["Ro\u0308cke"]))
    assert labels == [{"skirt"}]
    assert vocabulary.get_category_labels("Leichte Jacke") == {"blazer", "coat", "sweater"}
    assert vocabulary.get_category_labels("Shop/Kids/Tops") is None
    assert vocabulary.get_category_labels("Caps") == set()
    assert vocabulary.get_category_labels("Jeans") == {"jeans"}
    assert vocabulary.id != load_vocabulary().id == load_vocabulary().id


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("name\na", "needs the columns"),
        ("category,labels\nHosen,", "needs a category and labels"),
        ("category,labels\nHosen,pants\nhosen,jeans", "different labels"),
    ],
)
def test_invalid_user_file_raises_error(tmp_path, text, expected_message):
    (tmp_path / "terms.csv").write_text(text)
    with pytest.raises(EgparseError, match=expected_message):
        load_vocabulary(str(tmp_path / "terms.csv"))


def test_feed_colors_map_to_basic_color_names():
    assert set(terms.COLOR_TERMS) == set(COLOR_NAMES)
    feed_colors = ["Navy Blue", "Grey Melange", "OFF-WHITE", "Blue/Navy", "Black/White", "Multi", None]
    assert list(map(get_color_name, feed_colors)) == ["blue", "gray", "white", "blue", None, None, None]
