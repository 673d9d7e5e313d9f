"""Lists the images of a source directory, feed or manifest, with their storage versions."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, fields
from itertools import batched

import pyarrow as pa
import pyarrow.compute as pc

from egmodel.errors import EgparseError
from pipelines.feeds.reader import FeedOptions, read_feed
from pipelines.manifests import read_manifest, resolve_uris
from pipelines.parsing.config import ParseConfig
from pipelines.storage import StorageError, StoragePath, resolve_path
from pipelines.storage.concurrency import map_in_threads
from pipelines.storage.filenames import is_image_filename
from pipelines.tabular.files import is_table_file

logger = logging.getLogger(__name__)

LISTING_SCHEMA = pa.schema([("image_id", pa.string()), ("uri", pa.string()), ("source_version", pa.string())])
# The batch size for Arrow conversion and version requests. It bounds the number of live Python objects.
LISTING_BATCH_SIZE = 50_000
# A directory that contains at least this many images of a feed or manifest is listed to get their
# versions. For fewer images, one request per image is cheaper.
MIN_IMAGES_TO_LIST_DIRECTORY = 10


@dataclass(frozen=True)
class SourceListing:
    """The result of `list_source_images`.

    Attributes:
        images: One row of `LISTING_SCHEMA` per image. `source_version` is the result of
            `StoragePath.get_version`, such as an ETag, or null if it is unknown.
        skipped_count: The number of files in a source directory that `is_image_filename` rejects.
        feed_rows: `Feed.rows` if the source is a product feed, else None.
    """

    images: pa.Table
    skipped_count: int = 0
    feed_rows: pa.Table | None = None


def list_source_images(
    source: StoragePath,
    output: StoragePath,
    config: ParseConfig | None = None,
    *,
    request_versions: bool = True,
) -> SourceListing:
    """List the images of a source without reading their content.

    Args:
        source: A directory, which is listed recursively, a product feed or a manifest.
        output: The directory of the tables. If it is inside `source`, its files are excluded.
        config: Supplies the feed options and `base_url`. None selects the defaults of `ParseConfig`.
        request_versions: Whether to request the versions of a feed's or manifest's images. A first run
            has no stored version to compare them with.

    Returns:
        The id, URI and version of each image.

    Raises:
        StorageError: `source` cannot be listed or read.
        EgparseError: The feed or manifest is invalid, or the manifest repeats an `image_id`.
    """
    if not is_table_file(source):
        return _list_directory(source, output)
    config = config or ParseConfig(source.url, output.url)
    options = FeedOptions(**{field.name: getattr(config, field.name) for field in fields(FeedOptions)})
    feed = read_feed(source, options)
    images = _read_manifest_images(source, config.base_url) if feed is None else feed.images
    versions = pa.nulls(len(images), pa.string())
    if request_versions:
        uris = images["uri"].to_pylist()
        versions = pa.array(map(_fetch_versions(uris).get, uris), pa.string())
    return SourceListing(images.append_column("source_version", versions), feed_rows=feed and feed.rows)


def _list_directory(source: StoragePath, output: StoragePath) -> SourceListing:
    source_prefix = (source / "").url
    output_prefix = f"{output.get_canonical_url()}/"
    skipped_count = 0

    def iter_rows() -> Iterator[tuple[str, str, str | None]]:
        nonlocal skipped_count
        for filename, version in source.walk():
            if f"{source_prefix}{filename}".startswith(output_prefix):
                continue
            if not is_image_filename(filename):
                skipped_count += 1
                continue
            # Arrow cannot store a filename that is not UTF-8. The escaped name matches no file, so
            # the image gets error_kind="missing".
            image_id = filename.encode(errors="backslashreplace").decode()
            yield image_id, (source / image_id).url, version

    record_batches = []
    for rows in batched(iter_rows(), LISTING_BATCH_SIZE):
        columns = list(zip(*rows, strict=True))
        record_batches.append(pa.record_batch(columns, schema=LISTING_SCHEMA))
    images = pa.Table.from_batches(record_batches, LISTING_SCHEMA)
    return SourceListing(images, skipped_count)


def _read_manifest_images(manifest_file: StoragePath, base_url: str | None) -> pa.Table:
    columns = read_manifest(manifest_file, ["image_id"])
    image_ids = pa.array(columns.get("image_id", columns["uri"]), pa.string())
    _validate_unique_ids(image_ids, manifest_file)
    uris = resolve_uris(manifest_file, pa.array(columns["uri"], pa.string()), base_url)
    return pa.table({"image_id": image_ids, "uri": uris})


def _validate_unique_ids(image_ids: pa.Array, manifest_file: StoragePath) -> None:
    value_counts = pc.value_counts(image_ids)
    duplicates = value_counts.filter(pc.greater(value_counts.field("counts"), 1))
    if len(duplicates):
        duplicate_id = duplicates[0]["values"].as_py()
        raise EgparseError(
            f"{manifest_file} repeats the image_id {duplicate_id!r}. Give each image a unique image_id."
        )


def _fetch_versions(uris: list[str]) -> dict[str, str | None]:
    """Get the version of each URI from a listing of its directory, or else with its own request."""
    uris_by_directory = defaultdict(list)
    for uri in uris:
        directory_url = uri.rpartition("/")[0]
        uris_by_directory[directory_url].append(uri)

    def should_list(directory_url: str) -> bool:
        is_listable = bool(directory_url) and not directory_url.startswith("http")
        return is_listable and len(uris_by_directory[directory_url]) >= MIN_IMAGES_TO_LIST_DIRECTORY

    def list_directory_versions(directory_url: str) -> dict[str, str | None]:
        return _list_versions(directory_url, set(uris_by_directory[directory_url]))

    versions: dict[str, str | None] = {}
    directory_urls = list(filter(should_list, uris_by_directory))
    for directory_versions in map_in_threads(list_directory_versions, directory_urls):
        versions.update(directory_versions)

    remaining_uris = [uri for uri in uris if uri not in versions]
    # Each queued request takes about 2 kB of memory, so requests are submitted in batches.
    for batch in batched(remaining_uris, LISTING_BATCH_SIZE):
        versions.update(zip(batch, map_in_threads(_fetch_version_or_none, batch), strict=True))
    return versions


def _list_versions(directory_url: str, uris: set[str]) -> dict[str, str | None]:
    versions = {}
    try:
        for filename, version in resolve_path(directory_url).walk(recursive=False):
            uri = f"{directory_url}/{filename}"
            if uri in uris:
                versions[uri] = version
    except StorageError as error:
        # Read permission does not imply list permission.
        logger.debug("Requesting each version separately: %s", error)
        return {}
    return versions


def _fetch_version_or_none(uri: str) -> str | None:
    try:
        return resolve_path(uri).get_version()
    except StorageError:
        # The image is still fetched later, and its row then records the error.
        return None
