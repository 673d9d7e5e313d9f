"""Configuration of a parse run. The CLI options and the flow parameters are generated from it."""

import hashlib
from dataclasses import KW_ONLY, dataclass

from egmodel.config import Device, Precision, Windows
from egmodel.errors import EgparseError


@dataclass(frozen=True)
class ParseConfig:
    """Update the tables in OUTPUT to match the images in SOURCE.

    Args:
        source: A directory of images, a product feed or a manifest. A path or an fsspec URL.
        output: The directory of the tables. A path or an fsspec URL.
        model: A checkpoint file, a registry or `bundled`. Defaults to the model that the tables were
            built with, and to `bundled` for new tables.
        windows: `shared` runs the backbone once per image; `exact` runs it once per window.
        precision: The numeric precision. `auto` is the fastest one that the hardware supports.
        device: The inference device. `auto` uses GPUs if there are any.
        ray_address: The Jobs API of a Ray cluster, as http://host:8265, or `local` for a temporary
            cluster. By default the job runs on this machine, without Ray if it is small.
        max_workers: The maximum number of inference workers. Defaults to as many as the cluster can run.
        dry_run: Print the plan and write nothing.
        allow_mass_removal: Continue even if many images would be removed, or the tables were built
            from another source.
        max_failure_share: Fail the run if new failures exceed this fraction of the attempted images.
        base_url: The URL or directory that a feed's relative image paths start from. Defaults to the
            directory of the feed.
        id_column: The feed's column with the SKU or product id. Defaults to the format's own.
        image_column: The feed's columns with image paths, separated by commas, the main image first.
        title_column: The feed's column with the product title.
        category_column: The feed's column with the category.
        color_column: The feed's column with the color.
        vocabulary: A CSV file with the columns `category` and `labels`, which extends the built-in
            category names.
    """

    source: str
    output: str
    _: KW_ONLY
    model: str | None = None
    windows: Windows = "shared"
    precision: Precision = "auto"
    device: Device = "auto"
    ray_address: str | None = None
    max_workers: int | None = None
    dry_run: bool = False
    allow_mass_removal: bool = False
    max_failure_share: float = 0.05
    base_url: str | None = None
    id_column: str | None = None
    image_column: str | None = None
    title_column: str | None = None
    category_column: str | None = None
    color_column: str | None = None
    vocabulary: str | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.max_failure_share <= 1:
            raise EgparseError(
                f"max_failure_share must be a fraction from 0 to 1, got {self.max_failure_share}."
            )
        if self.max_workers is not None and self.max_workers < 1:
            raise EgparseError(f"max_workers must be at least 1, got {self.max_workers}.")

    @property
    def settings_id(self) -> str:
        """Hash of the options that affect results, stored in the `settings_id` column.

        It covers the requested values, not what `auto` resolves to, so a change of hardware does not
        outdate any row. Changing the hashed string would outdate every row of every existing table.
        """
        hashed_options = f"{self.windows} {self.precision}"
        return hashlib.sha256(hashed_options.encode()).hexdigest()[:16]
