"""Decodes image files to sRGB with their EXIF orientation applied, and resizes them for the model."""

import io
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from egmodel.config import SlidingWindowConfig
from egmodel.data.jpeg import restore_end_marker
from egmodel.data.rle import RunLengthMap
from egmodel.errors import ImageError

MAX_FILE_BYTES = 100 * 10**6
MAX_PIXELS = 150 * 10**6
# A JPEG is downscaled during decoding, to no less than this multiple of the model's input size.
JPEG_DRAFT_MARGIN = 1.5
MIN_OPAQUE_ALPHA = 128

Image.MAX_IMAGE_PIXELS = MAX_PIXELS
SUPPORTED_FORMATS = ["JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF"]
with suppress(ImportError):  # Optional, so that egmodel runs in a stock PyTorch environment.
    import pillow_heif

    pillow_heif.register_heif_opener()
    SUPPORTED_FORMATS.append("HEIF")

_TRANSPOSE_BY_EXIF_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_AXIS_SWAPPING_ORIENTATIONS = (5, 6, 7, 8)


@dataclass(frozen=True, kw_only=True)
class DecodedImage:
    """An image with its EXIF orientation and color profile applied.

    Attributes:
        image: RGB pixels, composited over white. Smaller than `size` if a JPEG was downscaled.
        alpha: The alpha channel, or None if the image is fully opaque.
        size: The (width, height) at full resolution.
    """

    image: Image.Image
    alpha: Image.Image | None
    size: tuple[int, int]


@dataclass(frozen=True, kw_only=True)
class ModelInput:
    """An image that is resized for the model.

    Attributes:
        pixels: uint8 RGB, (input height, input width, 3).
        height: The height at full resolution.
        width: The width at full resolution.
        opaque_mask: At full resolution, 1 for opaque and 0 for transparent pixels. None if the
            image is fully opaque.
    """

    pixels: np.ndarray
    height: int
    width: int
    opaque_mask: RunLengthMap | None


def preprocess_image(source: bytes | Image.Image, sliding_window: SlidingWindowConfig) -> ModelInput:
    """Decode an image and resize it to the model's input size.

    Args:
        source: The content of an image file, or a PIL image.
        sliding_window: Determines the input size.

    Raises:
        ImageError: The image cannot be decoded.
    """
    decoded = decode_image(source, sliding_window.long_side)
    width, height = decoded.size
    input_height, input_width = sliding_window.get_input_size(height, width)
    resized = decoded.image.resize((input_width, input_height), Image.Resampling.BILINEAR, reducing_gap=3)
    opaque_mask = None
    if decoded.alpha is not None:
        opaque_mask = RunLengthMap.from_array(np.asarray(decoded.alpha) >= MIN_OPAQUE_ALPHA)
    return ModelInput(pixels=np.asarray(resized), height=height, width=width, opaque_mask=opaque_mask)


def decode_image(source: bytes | Image.Image, long_side: int | None = None) -> DecodedImage:
    """Decode an image, and apply its EXIF orientation and color profile.

    Args:
        source: The content of an image file, or a PIL image.
        long_side: The size to which the caller will resize the longer side. If given, a large JPEG
            file is decoded at a reduced resolution, which is faster.

    Raises:
        ImageError: The file is empty, too large, corrupt or not in a supported format.
    """
    try:
        image = _open_image(source) if isinstance(source, bytes) else source
        width, height = image.size
        if not 0 < width * height <= MAX_PIXELS:
            raise Image.DecompressionBombError
        if long_side and isinstance(source, bytes):  # `draft` would modify a caller's PIL image.
            scale = JPEG_DRAFT_MARGIN * long_side / max(width, height)
            image.draft(None, (max(1, int(width * scale)), max(1, int(height * scale))))
        image.load()
        if image.format not in ("JPEG", "MPO"):  # Other decoders may apply the orientation in `load`.
            width, height = image.size
        if orientation := _get_exif_orientation(image):
            image = image.transpose(_TRANSPOSE_BY_EXIF_ORIENTATION[orientation])
            if orientation in _AXIS_SWAPPING_ORIENTATIONS:
                width, height = height, width
        rgb_image, alpha = _convert_to_srgb(image)
    except (ImageError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise ImageError("too_large", f"the image has over {MAX_PIXELS // 10**6} megapixels") from None
    except Exception as error:  # Pillow's decoders raise many different exception types.
        if isinstance(source, bytes) and (restored_file := restore_end_marker(source)):
            return decode_image(restored_file, long_side)
        raise ImageError("corrupt", f"the image is truncated or damaged ({error})") from None
    return DecodedImage(image=rgb_image, alpha=alpha, size=(width, height))


def encode_image(image: Image.Image, format: str, **options: object) -> bytes:
    """Return the content of an image file. `format` and `options` are passed to `Image.save`."""
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def validate_file_size(byte_count: int) -> None:
    """Raise `ImageError` if `byte_count` exceeds `MAX_FILE_BYTES`."""
    if byte_count > MAX_FILE_BYTES:
        raise ImageError("too_large", f"the file has over {MAX_FILE_BYTES // 10**6} MB")


def _open_image(data: bytes) -> Image.Image:
    """Parse the header of an image file without decoding its pixels."""
    validate_file_size(len(data))
    if not data:
        raise ImageError("empty", "the file is empty")
    try:
        return Image.open(io.BytesIO(data), formats=SUPPORTED_FORMATS)
    except UnidentifiedImageError:
        prefix = data[:512].lstrip(b"\xef\xbb\xbf \t\r\n")  # Skips a UTF-8 BOM and whitespace.
        if prefix.startswith(b"<"):
            raise ImageError("not_an_image", "the file holds HTML or XML, not an image") from None
        cause = (
            f"the file is not a {', '.join(SUPPORTED_FORMATS)} image, or its header is truncated or damaged"
        )
        raise ImageError("not_an_image", cause) from None


def _get_exif_orientation(image: Image.Image) -> int | None:
    """Return the EXIF orientation, or None if it requires no transformation."""
    with suppress(Exception):  # Invalid EXIF data is ignored, as in image viewers.
        orientation = image.getexif().get(ExifTags.Base.Orientation)
        if orientation in _TRANSPOSE_BY_EXIF_ORIENTATION:
            return orientation
    return None


def _convert_to_srgb(image: Image.Image) -> tuple[Image.Image, Image.Image | None]:
    """Return the sRGB image composited over white, and its alpha channel unless it is fully opaque."""
    icc_profile = image.info.get("icc_profile")
    if image.mode == "F":
        raise ImageError("not_an_image", "floating-point pixels have no defined brightness")
    if image.mode.startswith("I"):  # 16-bit grayscale, which `convert` would clip to white.
        high_bytes = np.asarray(image).clip(0, 65535) >> 8
        image = Image.fromarray(high_bytes.astype(np.uint8))

    alpha = None
    if image.has_transparency_data:
        alpha = image.convert("RGBA").getchannel("A")
        if alpha.getextrema() == (255, 255):
            alpha = None

    # The ICC transform takes pixels in the color space of the profile, without alpha.
    profile_mode = {"CMYK": "CMYK", "L": "L", "LA": "L"}.get(image.mode, "RGB")
    if image.mode == "P":  # Pillow warns if a palette with transparency is converted directly to RGB.
        image = image.convert("RGBA")
    if image.mode != profile_mode:
        image = image.convert(profile_mode)
    if icc_profile and (transform := _build_srgb_transform(icc_profile, profile_mode)):
        image = transform.apply(image)
    if image.mode != "RGB":
        image = image.convert("RGB")

    if alpha is not None:
        image = Image.composite(image, Image.new("RGB", image.size, "white"), alpha)
    return image, alpha


@lru_cache(maxsize=32)
def _build_srgb_transform(icc_profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return the transform from `icc_profile` to sRGB, or None if the profile is sRGB or invalid."""
    with suppress(OSError, ImageCms.PyCMSError):  # An invalid profile is ignored, as in image viewers.
        source_profile = ImageCms.ImageCmsProfile(io.BytesIO(icc_profile))
        description = ImageCms.getProfileDescription(source_profile)
        if not description.startswith(("sRGB IEC61966", "sRGB built-in")):
            return ImageCms.buildTransform(source_profile, ImageCms.createProfile("sRGB"), mode, "RGB")
    return None
