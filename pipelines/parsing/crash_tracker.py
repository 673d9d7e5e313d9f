"""Identifies an image that crashes its worker process, for example by a segfault in a decoder.

Ray reassigns the chunk of a crashed worker without limit, so one such image would block the job. A
crashed process cannot report anything, so attempts are recorded in storage before they start:

1. The first attempt at a chunk creates one file. This is the only cost when nothing crashes.
2. An attempt that finds that file is a retry. It increments a counter file before each image and
   deletes the file afterwards, so a counter that remains is the number of crashes on that image.
"""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from pipelines.storage import StoragePath, WriteConflictError

# An image gets error_kind="crashed" after this many worker crashes while it was being processed.
MAX_CRASHES_PER_IMAGE = 3


@dataclass(frozen=True)
class CrashTracker:
    """Records the attempts at one chunk.

    Attributes:
        directory: The directory of the attempt files, shared by all workers.
        chunk_id: Identifies the chunk within the job.
    """

    directory: StoragePath
    chunk_id: int

    def register_chunk_attempt(self) -> bool:
        """Record that the chunk has been started, and return whether it had been started before."""
        attempt_file = self.directory / str(self.chunk_id)
        try:
            attempt_file.write_if_match(uuid.uuid4().bytes, expected_version=None)
        except WriteConflictError:
            return True
        return False

    @contextmanager
    def track_image_attempt(self, image_index: int) -> Iterator[bool]:
        """Count a crash for an image unless the `with` block completes.

        Args:
            image_index: The index of the image in the chunk.

        Yields:
            Whether the image has reached `MAX_CRASHES_PER_IMAGE` and must be skipped. Its counter is
            then kept, so that later attempts at the chunk skip it too.
        """
        attempt_file = self.directory / f"{self.chunk_id}-{image_index}"
        crash_count = int(attempt_file.read()) if attempt_file.exists() else 0
        has_reached_limit = crash_count >= MAX_CRASHES_PER_IMAGE
        attempt_file.write(str(crash_count + 1).encode())
        yield has_reached_limit
        if not has_reached_limit:
            attempt_file.delete()
