"""Generates the demo's product feed and images, with deliberate errors for each review queue."""

from contextlib import suppress

import numpy as np
from PIL import Image, ImageOps

from egmodel.classes import CFPD_CLASSES
from egmodel.data.image_io import encode_image
from egmodel.data.synthetic import FABRIC_COLORS, generate_sample
from egmodel.errors import EgparseError
from pipelines.storage import NotFoundError, StoragePath

DEMO_IMAGE_COUNT = 24
# The value of the feed's `color` column for each of FABRIC_COLORS.
COLOR_NAMES = (
    "Red", "Navy", "Black", "Green", "Yellow", "Pink", "Purple", "Orange", "Grey", "Beige", "Brown", "Blue",
)  # fmt: skip
# The product of an image is the first of these labels that occurs in its mask.
CATEGORY_BY_LABEL = {
    "coat": "Coats",
    "blazer": "Blazers",
    "dress": "Dresses",
    "sweater": "Sweaters",
    "blouse": "Blouses",
    "t-shirt": "T-Shirts",
}
# The one-based numbers of the images that have each deliberate error.
WRONG_CATEGORY_IMAGE_NUMBERS = (4, 11, 19)
WRONG_COLOR_IMAGE_NUMBERS = (6, 13, 17)
SMALL_SUBJECT_IMAGE_NUMBER = 21
CROPPED_IMAGE_NUMBER = 22
ORIGINAL_NUMBER_BY_DUPLICATE = {24: 2}


def write_demo_catalog(feed_file: StoragePath, image_directory: StoragePath) -> None:
    """Write the feed, and the images that `image_directory` lacks.

    Raises:
        EgparseError: `image_directory` contains other files, apart from hidden ones, or `feed_file`
            exists with other content.
    """
    number_by_filename = {f"look-{number:02d}.jpg": number for number in range(1, DEMO_IMAGE_COUNT + 1)}
    existing_filenames = {name for name in image_directory.list_files() if not name.startswith(".")}
    if existing_filenames - number_by_filename.keys():
        raise EgparseError(
            f"{image_directory} contains files that the demo did not write. Choose another directory."
        )

    lines = ["id,image,title,category,color"]
    new_images = {}
    for filename, number in number_by_filename.items():
        image, mask = generate_sample(ORIGINAL_NUMBER_BY_DUPLICATE.get(number, number) - 1)
        lines.append(f"SKU-{number:03d},{filename},{_format_product_fields(number, image, mask)}")
        if filename not in existing_filenames:
            new_images[filename] = _apply_framing_error(number, image)
    lines.append(f"SKU-{DEMO_IMAGE_COUNT + 1:03d},,Red dress,Dresses,Red")
    feed_data = "".join(f"{line}\n" for line in lines).encode()

    with suppress(NotFoundError):
        if feed_file.read() != feed_data:
            raise EgparseError(f"{feed_file} differs from the demo's feed. Choose another directory.")
    feed_file.write(feed_data)
    for filename, image in new_images.items():
        (image_directory / filename).write(encode_image(image, "JPEG", quality=92))


def _format_product_fields(number: int, image: Image.Image, mask: np.ndarray) -> str:
    """Return the title, category and color of an image, from its exact mask, as CSV fields."""
    label = next(label for label in CATEGORY_BY_LABEL if (mask == CFPD_CLASSES.index(label)).any())
    median_color = np.median(np.asarray(image)[mask == CFPD_CLASSES.index(label)], axis=0)
    color_name = COLOR_NAMES[np.square(FABRIC_COLORS - median_color).sum(axis=1).argmin()]
    category = CATEGORY_BY_LABEL[label]
    title = f"{color_name} {label}"
    if number in WRONG_CATEGORY_IMAGE_NUMBERS:
        category = "Jeans" if label == "dress" else "Dresses"
    if number in WRONG_COLOR_IMAGE_NUMBERS:
        color_name = "Red" if color_name == "Green" else "Green"
    return f"{title},{category},{color_name}"


def _apply_framing_error(number: int, image: Image.Image) -> Image.Image:
    if number == SMALL_SUBJECT_IMAGE_NUMBER:
        padding = ((image.height // 2,) * 2, (image.width // 2,) * 2, (0, 0))
        return Image.fromarray(np.pad(np.asarray(image), padding, mode="edge"))
    if number == CROPPED_IMAGE_NUMBER:
        return ImageOps.crop(image, (round(0.45 * image.width), 0, 0, 0))
    return image
