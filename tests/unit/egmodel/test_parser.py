import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image

from egmodel import Parser
from egmodel.data.image_io import encode_image
from egmodel.data.synthetic import generate_sample
from egmodel.errors import ImageError
from tests.fixtures.datasets import make_jpeg

IMAGE_SIZES = [(100, 150), (150, 140), (100, 150), (84, 150)] * 2
IMAGES = [make_jpeg(seed, size) for seed, size in enumerate(IMAGE_SIZES)]


def assert_results_close(results, expected_results):
    for result, expected in zip(results, expected_results, strict=True):
        assert result.items
        assert (result.label_map == expected.label_map).mean() > 0.999


@pytest.fixture(scope="module")
def small_parser(small_model):
    return Parser.load(small_model, device="cpu")


@pytest.fixture(scope="module")
def single_image_results(small_parser):
    return [small_parser.parse(image)[0] for image in IMAGES]


@pytest.mark.parametrize("batch_size", [1, 3])
def test_parse_iterable_matches_single_image_results(small_model, single_image_results, batch_size):
    parser = Parser.load(small_model, device="cpu", batch_size=batch_size)
    assert_results_close(parser.parse(iter(IMAGES)), single_image_results)
    assert parser.parse([]) == []


def test_parser_is_thread_safe(small_parser, single_image_results):
    with ThreadPoolExecutor(4) as executor:
        results = [result for (result,) in executor.map(small_parser.parse, IMAGES)]
    assert_results_close(results, single_image_results)


def test_parse_with_one_image_per_thread_preserves_torch_thread_count(small_parser, single_image_results):
    original_thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        assert_results_close(small_parser.parse(IMAGES), single_image_results)
        assert torch.get_num_threads() == 2
        with ThreadPoolExecutor(1) as executor:
            assert executor.submit(torch.get_num_threads).result() == 2
    finally:
        torch.set_num_threads(original_thread_count)


def test_paths_bytes_and_pil_images_give_equal_results(small_parser, tmp_path):
    data = encode_image(generate_sample(2, (120, 180))[0], "PNG")
    path = tmp_path / "a.png"
    path.write_bytes(data)
    first_result, *other_results = small_parser.parse([path, str(path), data, Image.open(io.BytesIO(data))])
    assert first_result.items
    assert other_results == [first_result] * 3


def test_transparent_pixels_are_background(small_parser):
    image, mask = generate_sample(2)
    is_opaque = (mask > 0) & (np.arange(400) % 50 > 2)
    image.putalpha(Image.fromarray(is_opaque * np.uint8(255)))
    (result,) = small_parser.parse(encode_image(image, "PNG"))
    assert result.label_map[is_opaque].any()
    assert not result.label_map[~is_opaque].any()


def test_image_error_names_index_or_path(small_parser, tmp_path):
    with pytest.raises(ImageError, match="image 2: the file is empty"):
        small_parser.parse([*IMAGES[:2], b"", *IMAGES])
    (tmp_path / "bad.jpg").touch()
    with pytest.raises(ImageError, match=r"bad\.jpg: the file is empty"):
        small_parser.parse([IMAGES[0], tmp_path / "bad.jpg"])
