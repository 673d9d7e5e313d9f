import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms, ImageOps

from egmodel.config import PRESETS
from egmodel.data.image_io import decode_image, encode_image, preprocess_image
from egmodel.data.synthetic import generate_sample
from egmodel.errors import ImageError

SLIDING_WINDOW = PRESETS["compact"].sliding_window
IMAGE = generate_sample(2, (120, 180))[0]


def assert_decodes_to(data, expected_image, tolerance=0):
    actual = preprocess_image(data, SLIDING_WINDOW)
    expected = preprocess_image(expected_image, SLIDING_WINDOW)
    assert (actual.width, actual.height) == expected_image.size
    assert np.abs(actual.pixels.astype(int) - expected.pixels).mean() <= tolerance


def make_png_header(width, height):
    chunk = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n\0\0\0\r" + chunk + struct.pack(">I", zlib.crc32(chunk)) + b"\0\0\0\0IDAT"


@pytest.mark.parametrize(
    ("format", "mode", "options", "tolerance"),
    [
        ("JPEG", "RGB", {"progressive": True, "quality": 95}, 2), ("JPEG", "CMYK", {"quality": 95}, 2),
        ("JPEG", "L", {"quality": 95}, 1), ("PNG", "RGB", {}, 0), ("PNG", "RGBA", {}, 0), ("PNG", "P", {}, 0),
        ("PNG", "LA", {}, 0), ("PNG", "1", {}, 0), ("WEBP", "RGB", {"lossless": True}, 0),
        ("AVIF", "RGB", {"quality": 95}, 2), ("HEIF", "RGB", {"quality": 95}, 2), ("TIFF", "RGB", {}, 0),
        ("TIFF", "CMYK", {}, 0), ("BMP", "RGB", {}, 0), ("GIF", "P", {}, 0),
    ],
)  # fmt: skip
def test_each_format_and_mode_decodes_to_rgb(format, mode, options, tolerance):
    image = IMAGE.convert(mode)
    assert_decodes_to(encode_image(image, format, **options), image.convert("RGB"), tolerance)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_once(format, orientation):
    image = IMAGE.copy()
    image.getexif()[ExifTags.Base.Orientation] = orientation
    # The speed options only reduce the encoding time.
    options = {
        "TIFF": {},
        "AVIF": {"quality": 95, "speed": 10},
        "HEIF": {"quality": 95, "enc_params": {"preset": "ultrafast"}},
    }.get(format, {"quality": 95})
    data = encode_image(image, format, exif=image.getexif().tobytes(), **options)
    assert_decodes_to(data, ImageOps.exif_transpose(image), tolerance=2)


def test_downscaled_rotated_jpeg_reports_full_resolution():
    image = IMAGE.resize((1601, 2403))
    image.getexif()[ExifTags.Base.Orientation] = 6
    data = encode_image(image, "JPEG", exif=image.getexif(), quality=95)
    assert decode_image(data, long_side=384).image.width < 1000
    assert_decodes_to(data, ImageOps.exif_transpose(image), tolerance=2)


@pytest.mark.filterwarnings("ignore:.*EXIF")
@pytest.mark.parametrize(
    "options",
    [{"exif": b"Exif\0\0II*\0\xff\xff\xff\x7f"}, {"exif": b"Exif\0\0junk"}, {"icc_profile": b"junk"}],
)
def test_invalid_exif_or_icc_profile_is_ignored(options):
    assert_decodes_to(encode_image(IMAGE, "JPEG", quality=95, **options), IMAGE, tolerance=2)


def test_icc_profile_is_applied():
    srgb_profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    bgr_profile = srgb_profile.replace(b"rXYZ", b"_XYZ").replace(b"bXYZ", b"rXYZ").replace(b"_XYZ", b"bXYZ")
    bgr_profile = bgr_profile.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    bgr_image = Image.merge("RGB", IMAGE.split()[::-1])
    assert_decodes_to(encode_image(bgr_image, "PNG", icc_profile=bgr_profile), IMAGE, tolerance=1)


def test_16_bit_grayscale_is_scaled_not_clipped():
    grayscale = IMAGE.convert("L")
    grayscale_16_bit = Image.fromarray(np.asarray(grayscale).astype(np.uint16) * 257)
    assert_decodes_to(encode_image(grayscale_16_bit, "PNG"), grayscale.convert("RGB"))


def test_transparent_pixels_are_composited_over_white_and_masked():
    image, mask = generate_sample(2, (120, 180))
    is_opaque = (mask > 0) & (np.arange(120) % 50 > 2)
    rgba = np.dstack([np.asarray(image) * is_opaque[..., None], is_opaque * np.uint8(255)])
    data = encode_image(Image.fromarray(rgba), "PNG")
    assert_decodes_to(data, Image.fromarray(np.where(is_opaque[..., None], image, np.uint8(255))))
    assert (preprocess_image(data, SLIDING_WINDOW).opaque_mask.to_array() == is_opaque).all()


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("data", "kind", "cause"),
    [
        (b"", "empty", "empty"),
        (b"\n<!DOCTYPE html><html>", "not_an_image", "HTML"),
        (b"%!PS-Adobe-3.0 EPSF-3.0", "not_an_image", "not a JPEG"),
        (encode_image(IMAGE, "JPEG")[:1500], "corrupt", "truncated"),
        (encode_image(IMAGE, "PNG")[:1500], "corrupt", "truncated"),
        (make_png_header(13_000, 13_000), "too_large", "150 megapixels"),
        (make_png_header(90_000, 90_000), "too_large", "150 megapixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_file_raises_image_error_with_kind_and_cause(data, kind, cause):
    with pytest.raises(ImageError, match=cause) as error_info:
        preprocess_image(data, SLIDING_WINDOW)
    assert error_info.value.kind == kind
