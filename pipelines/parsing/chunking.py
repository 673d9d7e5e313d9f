"""Splits the pending images into chunks, the unit of scheduling and retry in the Ray job."""

import math
from collections.abc import Iterator

CPU_CHUNK_SIZE = 32
GPU_CHUNK_SIZE = 128
# Chunks shrink once the remaining images would fill fewer than this many chunks per actor.
REMAINING_CHUNKS_PER_ACTOR = 4


def split_into_chunks(image_count: int, actor_count: int, max_size: int) -> Iterator[slice]:
    """Split a range of images into chunks that shrink toward the end (guided self-scheduling).

    Large chunks amortize the per-chunk overhead, and small final chunks let the actors finish at about
    the same time.

    Args:
        image_count: The number of images.
        actor_count: The number of actors that process chunks in parallel.
        max_size: The maximum number of images in a chunk.

    Yields:
        Consecutive slices that cover `range(image_count)`.
    """
    # A small job still gives each actor about two chunks.
    min_size = min(max_size // 4, math.ceil(image_count / actor_count / 2))
    start = 0
    while start < image_count:
        remaining_count = image_count - start
        target_size = remaining_count // (REMAINING_CHUNKS_PER_ACTOR * actor_count)
        size = min(max(target_size, min_size), max_size, remaining_count)
        yield slice(start, start + size)
        start += size
