"""Input and result types that all export formats share."""

from dataclasses import dataclass, field
from typing import Any, Literal

# A row of the `images` table, with its rows of the `items` table under the key "items". An export
# adds "selected_items", the subset that it writes, and "products", its selected rows of `products`.
ImageRow = dict[str, Any]
CutoutSubject = Literal["item", "product", "figure"]


@dataclass
class ExportResult:
    """The outcome of an export.

    Attributes:
        image_count: The number of exported images.
        skipped_reasons: One message per image whose source file has changed or is missing.
    """

    image_count: int = 0
    skipped_reasons: list[str] = field(default_factory=list)
