import re

import pytest
from PIL import ImageOps

from egmodel.data.image_io import decode_image, encode_image
from egmodel.data.synthetic import generate_sample
from egmodel.errors import ImageError

PHOTO = generate_sample(2, (64, 96))[0]
IMAGES = {
    "rgb": PHOTO,
    "gray": PHOTO.convert("L"),
    "cmyk": PHOTO.convert("CMYK"),
    "white margin": ImageOps.expand(PHOTO, 64, "white"),
}
ENCODINGS = {
    "baseline": {},
    "optimized": {"optimize": True},
    "restarts": {"restart_marker_rows": 1},
    "progressive": {"progressive": True},
    "progressive restarts": {"progressive": True, "restart_marker_rows": 1},
}


@pytest.fixture(params=[(image, encoding) for image in IMAGES for encoding in ENCODINGS], ids=" ".join)
def jpeg_file(request):
    image_name, encoding = request.param
    # The comment contains an end marker, as an embedded thumbnail does.
    return encode_image(IMAGES[image_name], "JPEG", quality=90, comment=b"\xff\xd9", **ENCODINGS[encoding])


@pytest.mark.parametrize("missing_byte_count", [1, 2])
def test_file_without_end_marker_equals_the_complete_file(jpeg_file, missing_byte_count):
    for long_side in (None, 16):
        actual = decode_image(jpeg_file[:-missing_byte_count], long_side)
        expected = decode_image(jpeg_file, long_side)
        assert (actual.size, actual.image.tobytes()) == (expected.size, expected.image.tobytes())


def test_file_that_lacks_pixel_data_is_corrupt(jpeg_file):
    expected_pixels = decode_image(jpeg_file).image.tobytes()
    data_offset = jpeg_file.index(b"\xff\xda") + 20
    # Every boundary of a scan or a restart interval, the last bytes, and a sample of other offsets.
    marker_offsets = [match.start() for match in re.finditer(rb"\xff[\xc4\xd0-\xd7\xda]", jpeg_file)]
    lengths = {offset + shift for offset in marker_offsets for shift in (0, 2) if offset > data_offset}
    lengths |= {*range(data_offset, len(jpeg_file) - 2, 97), *range(len(jpeg_file) - 20, len(jpeg_file) - 2)}
    for length in sorted(lengths):
        try:
            pixels = decode_image(jpeg_file[:length]).image.tobytes()
        except ImageError as error:
            assert error.kind == "corrupt"
        else:  # The end of the last scan can encode only that no coefficient changes.
            assert length > jpeg_file.rindex(b"\xff\xda")
            assert pixels == expected_pixels


def test_progressive_file_whose_last_scan_is_overwritten_with_zeros_is_corrupt():
    data = encode_image(PHOTO, "JPEG", quality=90, progressive=True)
    with pytest.raises(ImageError, match="truncated"):
        decode_image(data[:-100] + bytes(4096))
