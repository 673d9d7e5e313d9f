"""Count how often the largest garment is classified correctly on flat lays and half-body views."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from benchmarks.flat_lays import list_flat_lays
from egmodel import Parser
from egmodel.data.catalog_views import ViewName, find_largest_garment, render_catalog_view
from egmodel.data.samples import Sample
from egmodel.results import ParseResult
from pipelines.datasets.factory import open_dataset

# In a half-body view, a prediction from the same group as the target counts as correct.
EQUIVALENT_LABEL_GROUPS = [{"t-shirt", "blouse", "sweater", "blazer", "coat"}, {"pants", "jeans", "legging"}]


def get_largest_garment_label(result: ParseResult) -> str | None:
    garments = [(item.area_px, item.label) for item in result.items if item.is_garment]
    return max(garments)[1] if garments else None


def get_equivalent_labels(label: str) -> set[str]:
    return next((group for group in EQUIVALENT_LABEL_GROUPS if label in group), {label})


def evaluate_flat_lays(parser: Parser, directory: Path) -> list[bool]:
    """Return, for each test flat lay, whether its largest garment has one of its allowed labels."""
    flat_lays = list_flat_lays(directory, "test")
    results = parser.parse([flat_lay.path for flat_lay in flat_lays])
    return [
        get_largest_garment_label(result) in flat_lay.allowed_labels
        for result, flat_lay in zip(results, flat_lays, strict=True)
    ]


def evaluate_views(
    parser: Parser, samples: list[Sample], view_name: ViewName, classes: Sequence[str]
) -> list[bool]:
    """Return, for each view that contains a garment, whether its largest garment is classified correctly."""
    images = []
    target_labels = []
    for sample in samples:
        view = render_catalog_view(sample, view_name, classes)
        if class_index := find_largest_garment(view.class_areas, classes):
            images.append(view.image)
            target_labels.append(classes[class_index])
    return [
        get_largest_garment_label(result) in get_equivalent_labels(target_label)
        for result, target_label in zip(parser.parse(images), target_labels, strict=True)
    ]


def main() -> None:
    argument_parser = argparse.ArgumentParser(description=__doc__)
    argument_parser.add_argument("data", type=Path, help="a directory that contains ccp/ and flat-lays/")
    argument_parser.add_argument("model", nargs="?", help="a checkpoint (default: the bundled model)")
    arguments = argument_parser.parse_args()

    parser = Parser.load(arguments.model)
    is_correct = evaluate_flat_lays(parser, arguments.data / "flat-lays")
    print(f"flat lays: {sum(is_correct)} of {len(is_correct)}")

    with open_dataset(str(arguments.data / "ccp")) as dataset:
        samples = list(dataset.iter_samples(dataset.get_records("test")))
    for view_name in ("upper", "lower"):
        is_correct = evaluate_views(parser, samples, view_name, dataset.classes)
        print(f"{view_name} halves on white: {sum(is_correct)} of {len(is_correct)}")


if __name__ == "__main__":
    main()
