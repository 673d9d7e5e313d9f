import pytest

from egmodel.errors import EgparseError
from pipelines.datasets.tags import read_boxes, read_tag_manifest

CLASSES = ("background", "coat", "dress", "shoe", "belt", "hair", "skin")
COAT, DRESS, SHOE, BELT, HAIR, SKIN = range(1, 7)
BOX_HEADER = "uri;tag;x_min;y_min;x_max;y_max;others\n"


def write_table(directory, text):
    (directory / "table.csv").write_text(text)
    return str(directory / "table.csv")


@pytest.mark.parametrize(
    ("cells", "expected_items", "expected_others"),
    [
        (" Coats | DRESSES ; shoes ,", ((COAT, DRESS), (SHOE,)), (HAIR, SKIN)),
        ("coat,", ((COAT,),), ()),
        ("coat;skin,", ((COAT,),), (HAIR, SKIN)),
        ("coat,Shoes; belt", ((COAT,),), (HAIR, SKIN, SHOE, BELT)),
        ("shoe,skin", ((SHOE,),), (SKIN,)),
        ("None,", (), ()),
    ],
)
def test_tag_row_gives_items_and_other_classes(tmp_path, cells, expected_items, expected_others):
    (image,) = read_tag_manifest(write_table(tmp_path, f"uri,tags,others\na.jpg,{cells}\n"), CLASSES)
    assert (image.items, image.other_classes) == (expected_items, expected_others)


@pytest.mark.parametrize(
    ("tags", "invalid_tag"),
    [("coat;kimono", "kimono"), ("background", "background"), (";", ""), ("none;coat", "none")],
)
def test_tag_that_is_not_an_item_class_is_rejected(tmp_path, tags, invalid_tag):
    with pytest.raises(EgparseError, match=f"a.jpg has the tag '{invalid_tag}'"):
        read_tag_manifest(write_table(tmp_path, f"uri,tags\na.jpg,{tags}\n"), CLASSES)


def test_classes_with_no_box_in_the_file_are_allowed_anywhere(tmp_path):
    rows = "a.jpg;Coat|dress;1;2;30,5;40;\nb.jpg;shoes;5;6;7;8;coat\na.jpg;shoe;0;50;9;60;\n"
    first, second = read_boxes(write_table(tmp_path, BOX_HEADER + rows), CLASSES)
    assert first.items == ((COAT, DRESS), (SHOE,))
    assert first.pixel_boxes == ((1, 2, 30.5, 40), (0, 50, 9, 60))
    assert first.other_classes == (BELT, HAIR, SKIN)
    assert second.other_classes == (COAT, BELT, HAIR, SKIN)


@pytest.mark.parametrize(
    ("box", "message"),
    [
        ("9;0;5;5", "x_min < x_max"),
        ("0;0;1,200;5", "plain numbers"),
        ("0;0;nan;5", "plain numbers"),
        ("0;0;;5", "has no x_max"),
        ("0.1;0.1;0.5;0.9", "not as fractions"),
    ],
)
def test_invalid_box_is_rejected(tmp_path, box, message):
    with pytest.raises(EgparseError, match=message):
        read_boxes(write_table(tmp_path, f"{BOX_HEADER}a.jpg;coat;{box};\n"), CLASSES)
