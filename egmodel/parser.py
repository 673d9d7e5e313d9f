"""The high-level inference API: images in, `ParseResult`s out."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched, chain, islice
from pathlib import Path
from typing import Self

import torch
from PIL import Image
from torch import Tensor

from egmodel.checkpoint import Checkpoint, load_checkpoint
from egmodel.config import Precision, Windows
from egmodel.data.image_io import ModelInput, preprocess_image, validate_file_size
from egmodel.devices import limit_torch_threads
from egmodel.errors import ImageError
from egmodel.inference.engine import SlidingWindowEngine
from egmodel.postprocessing.measurements import extract_items
from egmodel.prefetch import map_with_prefetch
from egmodel.results import ParseResult

ImageSource = str | os.PathLike[str] | bytes | Image.Image

# A batch contains images of one shape. Buffering several batches keeps them full when shapes are mixed.
PREFETCH_BATCH_COUNT = 4


class Parser:
    """Segments images into clothing items. Create one with `Parser.load`. Thread-safe.

    Attributes:
        model_id: The id of the checkpoint.
        config: The model configuration.
        engine: Computes the logits.
    """

    def __init__(self, checkpoint: Checkpoint, engine: SlidingWindowEngine) -> None:
        self.model_id = checkpoint.id
        self.config = checkpoint.config
        self.engine = engine

    @classmethod
    def load(
        cls,
        model: str | os.PathLike[str] | Checkpoint | None = None,
        *,
        windows: Windows = "shared",
        precision: Precision = "auto",
        device: str = "auto",
        batch_size: int | None = None,
    ) -> Self:
        """Load a model for inference.

        Args:
            model: A `Checkpoint`, the path or URL of a checkpoint file or a registry, or "bundled"
                (the default).
            windows: "shared" runs the backbone once per image, "exact" once per window.
            precision: The numeric format. "auto" selects the fastest one for the device.
            device: "cpu", "cuda", "cuda:N", or "auto" for CUDA if torch can use it.
            batch_size: The maximum number of images per forward pass. The default depends on the device.

        Raises:
            EgparseError: The model cannot be read, or an argument is invalid for this machine.
        """
        checkpoint = model if isinstance(model, Checkpoint) else load_checkpoint(model)
        engine = SlidingWindowEngine(
            checkpoint, windows=windows, precision=precision, device=device, batch_size=batch_size
        )
        return cls(checkpoint, engine)

    @property
    def classes(self) -> tuple[str, ...]:
        """The class names, indexed by class id."""
        return self.config.classes

    def parse(self, images: Iterable[ImageSource] | ImageSource) -> list[ParseResult]:
        """Parse images.

        Args:
            images: A local path, the bytes of an image file or a PIL image, or an iterable of those.

        Returns:
            One result for each image, in input order.

        Raises:
            ImageError: An image cannot be decoded. The message gives its path or index.
        """
        sources = [images] if isinstance(images, str | os.PathLike | bytes | Image.Image) else images
        return list(self.iter_results(enumerate(sources), self._load_input))

    def parse_preprocessed(self, inputs: Sequence[ModelInput]) -> list[ParseResult]:
        """Run the model and the postprocessing on results of `preprocess_image`, preserving their order."""

        def postprocess(indices: Sequence[int], pixels: Tensor, logits: Tensor) -> list[ParseResult]:
            sizes = [(inputs[index].height, inputs[index].width) for index in indices]
            opaque_masks = [inputs[index].opaque_mask for index in indices]
            return extract_items(logits, pixels, sizes, opaque_masks, self.config)

        return self.engine.predict([model_input.pixels for model_input in inputs], postprocess)

    def iter_results[T](
        self, sources: Iterable[T], preprocess: Callable[[T], ModelInput]
    ) -> Iterator[ParseResult]:
        """Parse any number of images with bounded memory use.

        Args:
            sources: Values that identify images. Consumed lazily.
            preprocess: Converts a source to a model input. Called from worker threads.

        Returns:
            An iterator over the results, in the order of `sources`.
        """
        thread_count = torch.get_num_threads()
        remaining_sources = iter(sources)
        first_sources = list(islice(remaining_sources, thread_count))
        all_sources = chain(first_sources, remaining_sources)
        has_image_per_thread = len(first_sources) == thread_count
        if self.engine.batch_size == 1 and thread_count > 1 and has_image_per_thread:
            return self._iter_results_per_thread(all_sources, preprocess, thread_count)
        return self._iter_results_in_batches(all_sources, preprocess, thread_count)

    def _iter_results_per_thread[T](
        self, sources: Iterable[T], preprocess: Callable[[T], ModelInput], thread_count: int
    ) -> Iterator[ParseResult]:
        """Parse one image per thread, which avoids the synchronization cost of intra-op parallelism."""

        def parse_source(source: T) -> ParseResult:
            return self.parse_preprocessed([preprocess(source)])[0]

        with ThreadPoolExecutor(thread_count, initializer=limit_torch_threads) as executor:
            yield from map_with_prefetch(executor, parse_source, sources, prefetch_count=2 * thread_count)

    def _iter_results_in_batches[T](
        self, sources: Iterable[T], preprocess: Callable[[T], ModelInput], thread_count: int
    ) -> Iterator[ParseResult]:
        """Preprocess in worker threads while the calling thread runs the model."""
        buffer_size = PREFETCH_BATCH_COUNT * self.engine.batch_size
        with ThreadPoolExecutor(thread_count) as executor:
            inputs = map_with_prefetch(executor, preprocess, sources, buffer_size + thread_count)
            for buffered_inputs in batched(inputs, buffer_size):
                yield from self.parse_preprocessed(buffered_inputs)

    def _load_input(self, indexed_source: tuple[int, ImageSource]) -> ModelInput:
        index, source = indexed_source
        name = f"image {index}"
        try:
            if isinstance(source, str | os.PathLike):
                name = os.fspath(source)
                validate_file_size(Path(source).stat().st_size)
                source = Path(source).read_bytes()
            return preprocess_image(source, self.config.sliding_window)
        except ImageError as error:
            raise ImageError(error.kind, f"{name}: {error}") from None
