"""Statistics of a parse run, their text form and the failure threshold."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from egmodel.errors import EgparseError
from pipelines.tables.products import ProductCounts

# Up to this many new failures do not fail a run, unless the allowed fraction is 0.
MIN_FAILURE_COUNT = 5
MAX_ERROR_EXAMPLES = 5


@dataclass(kw_only=True)
class RunSummary:
    """What a parse run planned and did. The `parse-catalog` flow returns it.

    Attributes:
        output: URL of the directory of the tables.
        model_id: Id of the model of this run.
        plan: The number of images that are new, changed, outdated, retried, unchanged and removed,
            and the number of skipped files.
        attempted_count: The number of images that were parsed or that failed.
        reused_count: The number of parsed images that took the rows of an image with the same content.
        item_count: The number of items found in this run.
        duration_seconds: Wall-clock time of the run.
        new_failure_count: The number of failures, excluding those that the plan marks `failed_before`.
        failures: The number of failures of each `error_kind`.
        error_examples: Up to `MAX_ERROR_EXAMPLES` lines of the form "image_id: error".
        products: The statistics of the `products` table, or None if the source is no feed.
        newer_model_id: The installed bundled model, if `model_id` is an earlier bundled model.
    """

    output: str
    model_id: str
    plan: dict[str, int]
    attempted_count: int = 0
    reused_count: int = 0
    item_count: int = 0
    duration_seconds: float = 0
    new_failure_count: int = 0
    failures: Counter[str] = field(default_factory=Counter)
    error_examples: list[str] = field(default_factory=list)
    products: ProductCounts | None = None
    newer_model_id: str | None = None

    @property
    def parsed_count(self) -> int:
        """The number of attempted images that did not fail."""
        return self.attempted_count - self.failures.total()

    def add_results(self, changes: pa.Table, previously_failed_ids: pa.Array) -> None:
        """Add the results of some images to the statistics.

        Args:
            changes: One row of `CHANGES_SCHEMA` per attempted image.
            previously_failed_ids: Ids of the images whose failure does not count as new.
        """
        self.attempted_count += len(changes)
        self.reused_count += pc.sum(changes["is_reused"], min_count=0).as_py()
        self.item_count += pc.sum(changes["item_count"]).as_py()

        failed_images = changes.filter(pc.is_valid(changes["error_kind"]))
        if not len(failed_images):
            return
        for row in failed_images.select(["image_id", "error", "error_kind"]).to_pylist():
            self.failures[row["error_kind"]] += 1
            if len(self.error_examples) < MAX_ERROR_EXAMPLES:
                self.error_examples.append(f"{row['image_id']}: {row['error']}")
        is_repeated_failure = pc.is_in(failed_images["image_id"], previously_failed_ids)
        self.new_failure_count += len(failed_images) - pc.sum(is_repeated_failure).as_py()

    def format_plan(self) -> str:
        """Return one line with the plan's non-zero counts and the model id."""
        counts = ", ".join(f"{count:,} {category}" for category, count in self.plan.items() if count)
        return f"Plan: {counts or 'no images'} (model {self.model_id})."

    def format_results(self) -> list[str]:
        """Return one line with the totals, followed by the products, the failures and a model notice."""
        removed_count = self.plan["removed"]
        if self.attempted_count or removed_count:
            lines = [
                f"Parsed {self.parsed_count:,} images into {self.item_count:,} items and removed "
                f"{removed_count:,}, in {self.duration_seconds:.1f} s. Tables: {self.output}"
            ]
        elif self.products and self.products.is_updated:
            lines = [f"Updated the products with no inference. Tables: {self.output}"]
        else:
            lines = [f"Nothing to do: {self.output} is up to date."]

        if self.reused_count:
            lines.append(f"Reused the rows of identical content for {self.reused_count:,} images.")
        if self.products:
            lines.append(
                f"Products: {self.products.product_count:,}, of which {self.products.mismatch_count:,} have "
                f"a category mismatch and {self.products.unknown_count:,} could not be checked."
            )
        if self.failures:
            counts = ", ".join(f"{count:,} {kind}" for kind, count in self.failures.most_common())
            lines.append(f"Failed: {counts}. See the `error` column of the images table.")
            lines.extend(f"  {example}" for example in self.error_examples)
        if self.newer_model_id:
            lines.append(
                f"Model {self.model_id} is an earlier bundled model, and the newer {self.newer_model_id} is "
                "installed. Pass `--model bundled` to parse every image again with it."
            )
        return lines

    def get_run_columns(self) -> dict[str, Any]:
        """Return the model and the counts, by column of the `runs` table."""
        columns = {f"{category}_count": count for category, count in self.plan.items()}
        columns["parsed_count"] = self.parsed_count
        columns["reused_count"] = self.reused_count
        columns["failed_count"] = self.failures.total()
        columns["item_count"] = self.item_count
        if self.products:
            columns["product_count"] = self.products.product_count
            columns["mismatch_count"] = self.products.mismatch_count
        return {"model_id": self.model_id, **columns}

    def get_failure_reason(self, max_fraction: float) -> str | None:
        """Return why the failed images fail the run, or None if they do not.

        Up to `MIN_FAILURE_COUNT` failures are tolerated, unless `max_fraction` is 0. Above that, a run
        fails if the new failures exceed `max_fraction` of the attempted images, or the unreachable
        images exceed it of the whole source. It also fails if every source image is unreachable. The
        last two conditions hold on every run for as long as an outage lasts.

        Args:
            max_fraction: The allowed fraction of failures. With 1, no failure fails a run.
        """
        tolerated_count = MIN_FAILURE_COUNT if max_fraction else 0
        source_count = sum(self.plan.values()) - self.plan["removed"] - self.plan["skipped"]
        unreachable_count = self.failures["unreachable"]
        is_outage = unreachable_count > tolerated_count or unreachable_count == source_count

        if self.new_failure_count > max(tolerated_count, max_fraction * self.attempted_count):
            cause = f"{self.new_failure_count:,} of the {self.attempted_count:,} images attempted failed"
        elif is_outage and unreachable_count > max_fraction * source_count:
            cause = f"{unreachable_count:,} of the source's {source_count:,} images are unreachable"
        else:
            return None
        return (
            f"{cause}, which exceeds max_failure_share ({max_fraction:.0%}). The other images are "
            f"committed. See the `error` column in {self.output}/images."
        )

    def validate_failure_fraction(self, max_fraction: float) -> None:
        """Raise the result of `get_failure_reason`, if there is one, as an `EgparseError`."""
        if failure_reason := self.get_failure_reason(max_fraction):
            raise EgparseError(failure_reason)
