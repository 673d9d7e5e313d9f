"""Selects the rows of a report or an export by product, label and label group."""

from collections.abc import Iterable
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from egmodel.classes import get_label_group
from egmodel.errors import EgparseError
from pipelines.registry.store import load_model
from pipelines.storage.concurrency import map_in_threads
from pipelines.tables.paths import get_model_path
from pipelines.tables.reader import TableReader


@dataclass(frozen=True)
class RowSelection:
    """A row is selected if it belongs to one of the products, and has one of the labels or groups.

    An empty tuple is no restriction.
    """

    product_ids: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()

    def format_description(self) -> str:
        """Return the selected values as text, which is empty if all rows are selected."""
        return ", ".join([*self.product_ids, *self.labels, *self.groups])


class SelectedRows:
    """Reads the selected rows of the tables.

    Args:
        reader: The tables.
        selection: The products and classes to select.
        filter_images_by_label: Whether to omit the images that have no item with a selected label.

    Attributes:
        labels: The selected labels, with the groups expanded. Empty if all labels are selected.
        shard_indices: The shards that can have selected rows.

    Raises:
        EgparseError: `selection` has a product, label or group that the tables lack.
    """

    def __init__(self, reader: TableReader, selection: RowSelection, *, filter_images_by_label: bool) -> None:
        self._reader = reader
        self._product_ids = pa.array(selection.product_ids, pa.string())
        self.labels = self._resolve_labels(selection)
        self.shard_indices = reader.shard_indices
        # The selected image ids of each shard, or None if all images are selected.
        self._image_ids: dict[int, pa.ChunkedArray] | None = None
        if selection.product_ids:
            self._select_product_images(selection.product_ids)
        if self.labels and filter_images_by_label:
            self._select_labeled_images()

    def validate_has_products(self) -> None:
        """Raise `EgparseError` if the `products` table is empty."""
        reader = self._reader
        if not any(len(reader.read_products(index, ["product_id"])) for index in reader.shard_indices):
            raise EgparseError(f"{reader.output} has no products. Run `egparse parse` on a product feed.")

    def read_images(self, shard_index: int, columns: list[str] | None = None) -> pa.Table:
        """Return the selected `images` rows of one shard. `columns` must include `image_id`."""
        return self._filter_by_image(self._reader.read_images(shard_index, columns), shard_index)

    def read_items(self, shard_index: int, columns: list[str] | None = None) -> pa.Table:
        """Return all items of the selected images of one shard, whatever their labels."""
        return self._filter_by_image(self._reader.read_items(shard_index, columns), shard_index)

    def read_products(self, shard_index: int, columns: list[str]) -> pa.Table:
        """Return the `products` rows of one shard that have a selected id and a selected `label`."""
        products = self._reader.read_products(shard_index, _get_distinct([*columns, "product_id", "label"]))
        if len(self._product_ids):
            products = products.filter(pc.is_in(products["product_id"], self._product_ids))
        return self._filter_by_label(products).select(columns)

    def read_all_images(self, columns: list[str]) -> pa.Table:
        """Return `image_id`, `columns` and the shard index, as `shard`, of all selected images."""

        def read_with_shard_column(shard_index: int) -> pa.Table:
            images = self.read_images(shard_index, _get_distinct(["image_id", *columns]))
            return images.append_column("shard", pa.repeat(pa.scalar(shard_index, pa.int32()), len(images)))

        return pa.concat_tables(map_in_threads(read_with_shard_column, self.shard_indices))

    def read_all_products(self, columns: list[str]) -> pa.Table:
        """Return `columns` of all selected `products` rows."""
        tables = map_in_threads(lambda index: self.read_products(index, columns), self.shard_indices)
        return pa.concat_tables(tables)

    def _filter_by_image(self, rows: pa.Table, shard_index: int) -> pa.Table:
        if self._image_ids is None:
            return rows
        return rows.filter(pc.is_in(rows["image_id"], self._image_ids[shard_index]))

    def _filter_by_label(self, rows: pa.Table) -> pa.Table:
        return rows.filter(pc.is_in(rows["label"], pa.array(self.labels))) if self.labels else rows

    def _resolve_labels(self, selection: RowSelection) -> list[str]:
        if not selection.labels and not selection.groups:
            return []
        reader = self._reader
        shards = map_in_threads(lambda index: reader.read_images(index, ["model_id"]), reader.shard_indices)
        classes = load_classes(reader, pa.concat_tables(shards)["model_id"].unique().to_pylist())[1:]
        groups = _get_distinct(map(get_label_group, classes))
        for kind, values, choices in (
            ("class", selection.labels, classes),
            ("group", selection.groups, groups),
        ):
            if unknown := set(values) - set(choices):
                raise EgparseError(f"There is no {kind} {min(unknown)!r}. Choose from: {', '.join(choices)}.")
        return [
            name for name in classes if name in selection.labels or get_label_group(name) in selection.groups
        ]

    def _select_product_images(self, product_ids: tuple[str, ...]) -> None:
        def read_selected_products(shard_index: int) -> pa.Table:
            products = self._reader.read_products(shard_index, ["product_id", "image_id"])
            return products.filter(pc.is_in(products["product_id"], self._product_ids))

        self.validate_has_products()
        shards = map_in_threads(read_selected_products, self.shard_indices)
        if unknown := set(product_ids) - set(pa.concat_tables(shards)["product_id"].to_pylist()):
            raise EgparseError(f"There is no product {min(unknown)!r} in {self._reader.output}.")
        pairs = zip(self.shard_indices, shards, strict=True)
        self._image_ids = {index: products["image_id"] for index, products in pairs if len(products)}
        self.shard_indices = list(self._image_ids)

    def _select_labeled_images(self) -> None:
        def read_image_ids(shard_index: int) -> tuple[int, pa.ChunkedArray]:
            items = self.read_items(shard_index, ["image_id", "label"])
            return shard_index, self._filter_by_label(items)["image_id"]

        self._image_ids = dict(map_in_threads(read_image_ids, self.shard_indices))


def load_classes(reader: TableReader, row_model_ids: list[str]) -> tuple[str, ...]:
    """Return the classes of the tables' current model, followed by the additional classes of others.

    The rows come from several models if a run that changed the model has not completed.
    """
    classes: list[str] = []
    for model_id in _get_distinct(filter(None, [reader.state.model_id, *sorted(row_model_ids)])):
        classes.extend(load_model(get_model_path(reader.output, model_id).url).config.classes)
    return tuple(_get_distinct(classes))


def _get_distinct(values: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(values))
