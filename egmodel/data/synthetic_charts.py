"""Generated size charts and banners: catalog images that contain no clothing."""

import numpy as np
from PIL import Image, ImageDraw

WORDS = ("SIZE", "XS", "S", "M", "L", "XL", "Chest", "Waist", "Hip", "Length", "cm", "inch", "SALE", "NEW")


def generate_chart(seed: int) -> tuple[Image.Image, np.ndarray]:
    """Return a table of random words and numbers, and its empty mask. With few cells it is a banner."""
    rng = np.random.default_rng(seed)
    width, height = rng.integers(280, 512, 2).tolist()
    paper_color, header_color = (tuple(rng.integers(0, 256, 3).tolist()) for _ in range(2))
    if rng.random() < 0.7:
        paper_color = (255, 255, 255)
    text_color = "black" if sum(paper_color) > 380 else "white"
    image = Image.new("RGB", (width, height), paper_color)
    draw = ImageDraw.Draw(image)

    row_count, column_count = int(rng.integers(1, 12)), int(rng.integers(1, 7))
    margin_x, margin_y = rng.uniform(0.02, 0.12) * width, rng.uniform(0.02, 0.3) * height
    cell_width = (width - 2 * margin_x) / column_count
    cell_height = (height - 2 * margin_y) / row_count
    grid_color = text_color if rng.random() < 0.7 else None
    fill_period = rng.choice([2, row_count + 1])
    font_size = max(6, min(0.6 * cell_height, 0.25 * cell_width))
    for row, column in np.ndindex(row_count, column_count):
        left, top = margin_x + column * cell_width, margin_y + row * cell_height
        fill_color = header_color if row % fill_period == 0 else None
        draw.rectangle((left, top, left + cell_width, top + cell_height), fill_color, grid_color)
        text = str(rng.integers(20, 130) if row and column else rng.choice(WORDS))
        center = (left + cell_width / 2, top + cell_height / 2)
        draw.text(center, text, text_color, anchor="mm", font_size=font_size)
    return image, np.zeros((height, width), np.uint8)
