"""The state of one inference process, which is a Ray actor or the subprocess of a small job."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pipelines.parsing.fetching import ImageRecord
from pipelines.parsing.stages import ChunkStages

# A worker runs inference on one chunk while a second chunk waits for storage I/O.
CONCURRENT_CHUNK_COUNT = 2


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Skip garbage collection in a block that creates only long-lived objects, as importing torch does."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


class InferenceWorker:
    """Holds one copy of the model, and applies every stage to a chunk. Creating it imports torch.

    Args:
        stages: The stages of the job.
        device: "cpu", "cuda" or "auto".
    """

    def __init__(self, stages: ChunkStages, device: str) -> None:
        self._stages = stages
        self._parser = stages.load_parser(device)
        self._inference_lock = threading.Lock()

    def process_chunk(self, chunk_id: int, rows: list[dict[str, Any]]) -> None:
        """Fetch, decode, infer and write the images in `rows`. Several threads may call this at once."""
        records = self._stages.load_chunk(
            chunk_id, rows, transform=self._infer_image, inference_lock=self._inference_lock
        )
        self._stages.write_chunk(chunk_id, records)

    def infer_chunk(self, records: list[ImageRecord]) -> list[ImageRecord]:
        """Run the model on records that another process has decoded."""
        return self._stages.infer_chunk(self._parser, records)

    def _infer_image(self, record: ImageRecord) -> ImageRecord:
        return self.infer_chunk([record])[0]
