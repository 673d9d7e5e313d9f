"""The `predict` command: parses images in this process, without Ray, Prefect or tables."""

import json
import sys
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from egmodel.config import Device, Precision, Windows
from egmodel.errors import EgparseError, ImageError

if TYPE_CHECKING:
    from egmodel.results import ParseResult
    from pipelines.storage import StoragePath

OVERLAY_SUFFIX = ".overlay.png"
OVERLAY_LONG_SIDE = 1600


def run_predict(
    images: list[str],
    /,
    *,
    as_json: Annotated[bool, Parameter(name="--json")] = False,
    overlay: str | None = None,
    model: str = "bundled",
    windows: Windows = "shared",
    precision: Precision = "auto",
    device: Device = "auto",
) -> None:
    """Print the items and the image checks of IMAGES. Writes no table.

    Args:
        images: Image files, as paths or URLs.
        as_json: Print one JSON object per image and line, with the masks.
        overlay: A directory in which to save each image with its masks drawn, as NAME.overlay.png.
        model: A checkpoint file, a registry or `bundled`.
        windows: `shared` runs the backbone once per image, `exact` once per window.
        precision: The numeric format. `auto` selects the fastest one for the device.
        device: The device of the model. `auto` selects a GPU if torch can use one.
    """
    from egmodel.data.image_io import preprocess_image, validate_file_size
    from pipelines.storage import resolve_path

    overlay_directory = resolve_path(overlay) if overlay else None
    overlay_names = _get_overlay_names(images)
    parser = None
    failure_count = 0
    for image in images:
        try:
            data, _ = resolve_path(image).read_with_version(validate_file_size)
        except EgparseError as error:
            failure_count += 1
            _print_error(image, error)
            continue
        if parser is None:  # Importing torch takes seconds, so a wrong path is reported first.
            from egmodel.parser import Parser

            parser = Parser.load(model, windows=windows, precision=precision, device=device)
        try:
            (result,) = parser.parse_preprocessed([preprocess_image(data, parser.config.sliding_window)])
        except ImageError as error:
            failure_count += 1
            _print_error(image, error)
            continue
        print(format_json(image, parser.model_id, result) if as_json else format_text(image, result))
        if overlay_directory is not None:
            _write_overlay(overlay_directory / overlay_names[image], data, result)
    if failure_count:
        raise EgparseError(f"{failure_count:,} of {len(images):,} images could not be parsed.")


def format_json(image: str, model_id: str, result: "ParseResult") -> str:
    """Return one line of JSON whose keys are columns of the `images` table, plus `image` and `items`."""
    fields = {"image": image, "model_id": model_id, "width": result.width, "height": result.height}
    return json.dumps(fields | vars(result.checks) | {"items": [vars(item) for item in result.items]})


def format_text(image: str, result: "ParseResult") -> str:
    """Return a summary of the image checks, and a table of the items in descending order of area."""
    checks = result.checks
    background = "uniform" if checks.is_background_uniform else "not uniform"
    lines = [
        f"{image}: {result.width}x{result.height}, {checks.shot_type}, persons: {checks.person_count}",
        f"  subject {checks.subject_frac:.1%}, cropped edges: {checks.cropped_edges or 'none'}, "
        f"background {checks.background_hex} ({background})",
    ]
    if not result.items:
        return "\n".join([*lines, "  no items"])
    label_width = max(len("label"), *(len(item.label) for item in result.items))
    lines.append(f"  {'label':{label_width}}  confidence    area  y_center  color")
    for item in sorted(result.items, key=lambda item: item.area_px, reverse=True):
        color = f"{item.color_name} {item.color_hex}"
        if item.secondary_color_name:
            color += (
                f", {item.secondary_color_frac:.0%} {item.secondary_color_name} {item.secondary_color_hex}"
            )
        measures = f"{item.confidence:10.2f}  {item.area_frac:6.1%}  {item.y_center:8.2f}"
        lines.append(f"  {item.label:{label_width}}  {measures}  {color}")
    return "\n".join(lines)


def _get_overlay_names(images: Sequence[str]) -> dict[str, str]:
    """Return a distinct filename for each image. Equal names get the suffixes -2, -3 and so on."""
    filenames: dict[str, str] = {}
    used_names = set()
    for image in dict.fromkeys(images):
        stem = PurePosixPath(image.partition("?")[0] if "://" in image else image).stem
        name = stem
        occurrence = 1
        while name.casefold() in used_names:
            occurrence += 1
            name = f"{stem}-{occurrence}"
        used_names.add(name.casefold())
        filenames[image] = name + OVERLAY_SUFFIX
    return filenames


def _write_overlay(file: "StoragePath", data: bytes, result: "ParseResult") -> None:
    from egmodel.data.image_io import encode_image
    from pipelines import overlay

    file.write(encode_image(overlay(data, result.items, OVERLAY_LONG_SIDE), "PNG"))


def _print_error(image: str, error: EgparseError) -> None:
    print(f"{image}: {error}", file=sys.stderr)
