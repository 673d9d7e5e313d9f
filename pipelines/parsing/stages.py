"""The stages that a worker applies to a chunk of images: fetch, decode, infer, write.

This module does not import Ray, so the subprocess job can use it too.
"""

import logging
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from egmodel.config import ModelConfig
from egmodel.data.image_io import preprocess_image
from egmodel.errors import ImageError
from egmodel.prefetch import map_with_prefetch
from pipelines.parsing.crash_tracker import CrashTracker
from pipelines.parsing.fetching import ImageRecord, fetch_image
from pipelines.parsing.job_config import ParseJobConfig
from pipelines.storage.arrow_ipc import serialize_table
from pipelines.tables.schema import CHANGES_SCHEMA

if TYPE_CHECKING:
    from egmodel.parser import Parser
    from egmodel.results import ParseResult

logger = logging.getLogger(__name__)

# Concurrent fetches per chunk. A worker that only decodes consumes images faster and needs more.
PREFETCH_COUNT_WITH_INFERENCE = 4
PREFETCH_COUNT_DECODE_ONLY = 16
# The capacity of a worker's LRU cache of results by content hash, for duplicate files within one job.
RESULT_CACHE_SIZE = 2048
CRASH_ERROR_MESSAGE = "the worker process crashed on every attempt to parse this image"


@dataclass(frozen=True)
class ChunkStages:
    """The stages of one job. Instances are pickled to the workers, so they hold no model weights."""

    job_config: ParseJobConfig
    model_config: ModelConfig
    _result_cache: OrderedDict[str, dict[str, Any]] = field(
        default_factory=OrderedDict, init=False, repr=False
    )

    def load_chunk(
        self,
        chunk_id: int,
        rows: list[dict[str, Any]],
        transform: Callable[[ImageRecord], ImageRecord] | None = None,
        inference_lock: AbstractContextManager[Any] | None = None,
    ) -> list[ImageRecord]:
        """Fetch the images of a chunk concurrently, and decode them one at a time.

        If an earlier attempt at the chunk crashed, a `CrashTracker` identifies the image that caused it.

        Args:
            chunk_id: Identifies the chunk within the job.
            rows: The chunk's rows of `ParseJobConfig.pending_images_file`.
            transform: Applied to each record directly after decoding, usually to run inference. A crash
                in it is attributed to that image. None only decodes.
            inference_lock: Held while decoding and transforming. It is acquired after the first image
                has been fetched, so that this chunk's storage latency overlaps another's inference.

        Returns:
            One record per row, in the same order.
        """

        def process_record(record: ImageRecord) -> ImageRecord:
            record = self._decode_image(record)
            return transform(record) if transform and not record.is_finished else record

        def process_with_crash_tracking(record: ImageRecord, image_index: int) -> ImageRecord:
            with crash_tracker.track_image_attempt(image_index) as has_reached_crash_limit:
                if has_reached_crash_limit:
                    logger.info("Skipping %s: %s", record.row["uri"], CRASH_ERROR_MESSAGE)
                    return record.with_error("crashed", CRASH_ERROR_MESSAGE)
                return process_record(record)

        crash_tracker = CrashTracker(self.job_config.attempts_directory, chunk_id)
        prefetch_count = PREFETCH_COUNT_WITH_INFERENCE if transform else PREFETCH_COUNT_DECODE_ONLY
        records = []
        # The extra thread registers the attempt while the first images are being fetched.
        with ThreadPoolExecutor(prefetch_count + 1) as executor:
            is_retry_future = executor.submit(crash_tracker.register_chunk_attempt)
            fetched_records = map_with_prefetch(
                executor, partial(fetch_image, self.job_config), rows, prefetch_count
            )
            first_records = list(islice(fetched_records, 1))  # waits for one fetch before taking the lock
            is_retry = is_retry_future.result()
            with inference_lock or nullcontext():
                for image_index, record in enumerate(chain(first_records, fetched_records)):
                    if record.is_finished:
                        records.append(record)
                    elif is_retry:
                        records.append(process_with_crash_tracking(record, image_index))
                    else:
                        records.append(process_record(record))
        return records

    def load_parser(self, device: str) -> "Parser":
        """Load the job's checkpoint onto `device`. This imports torch."""
        from egmodel.parser import Parser

        return Parser.load(
            self.job_config.load_checkpoint(),
            windows=self.job_config.windows,
            precision=self.job_config.precision,
            device=device,
        )

    def infer_chunk(self, parser: "Parser", records: list[ImageRecord]) -> list[ImageRecord]:
        """Run the model on the decoded images of a chunk, once for each content hash.

        Args:
            parser: The result of `load_parser`.
            records: Decoded or finished records.

        Returns:
            The records in the same order, with result columns instead of `model_input`. Records that
            were already finished are unchanged.
        """
        model_inputs = {
            record.row["content_hash"]: record.model_input
            for record in records
            if record.model_input and record.row["content_hash"] not in self._result_cache
        }
        results = parser.parse_preprocessed(list(model_inputs.values())) if model_inputs else []
        new_results = dict(zip(model_inputs, map(_get_result_columns, results), strict=True))

        finished_records = []
        for record in records:
            if record.model_input:
                content_hash = record.row["content_hash"]
                is_reused = content_hash in self._result_cache
                # Removing and reinserting the entry marks it as the most recently used.
                result_columns = self._result_cache.pop(content_hash, None) or new_results[content_hash]
                self._result_cache[content_hash] = result_columns
                record = record.with_result(result_columns, is_reused=is_reused)
            finished_records.append(record)
        while len(self._result_cache) > RESULT_CACHE_SIZE:
            self._result_cache.popitem(last=False)
        return finished_records

    def write_chunk(self, chunk_id: int, records: list[ImageRecord]) -> None:
        """Write the rows of a chunk to the staging directory, for the coordinator to commit.

        Args:
            chunk_id: Identifies the chunk within the job. A repeated attempt overwrites the same file.
            records: Parsed or failed records.
        """
        run_columns = {
            "model_id": self.job_config.model_id,
            "settings_id": self.job_config.settings_id,
            "run_id": self.job_config.run_id,
            "parsed_at": datetime.now(UTC),
        }
        rows = []
        for record in records:
            item_columns = run_columns | {"image_id": record.row["image_id"]}
            items = [item | item_columns for item in record.row.get("items", ())]
            rows.append(record.row | run_columns | {"items": items, "item_count": len(items)})
        changes = pa.Table.from_pylist(rows, CHANGES_SCHEMA)
        result_file = self.job_config.results_directory / f"{chunk_id}.arrow"
        result_file.write(serialize_table(changes))

    def _decode_image(self, record: ImageRecord) -> ImageRecord:
        try:
            model_input = preprocess_image(record.data, self.model_config.sliding_window)
        except ImageError as error:
            return record.with_decoding_error(error)
        return ImageRecord(row=record.row, model_input=model_input)


def _get_result_columns(result: "ParseResult") -> dict[str, Any]:
    items = [vars(item) for item in result.items]
    return {"width": result.width, "height": result.height, **vars(result.checks), "items": items}
