"""Run the naive sliding window on unmodified Ray Data or Daft, from JPEG files to Parquet."""

import argparse
import os
import secrets
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from pycocotools import mask as coco_mask

from egmodel.classes import BACKGROUND_INDEX
from pipelines.cluster.driver import start_local_cluster
from pipelines.cluster.local_job import LOCAL_CLUSTER_ENVIRONMENT

CORE_COUNT = len(os.sched_getaffinity(0))
BATCH_SIZE = 8
BOX_FIELDS = ("x", "y", "width", "height")


class Segmenter:
    """A single-threaded worker. It runs in bf16 if the CPU supports it, and otherwise in fp32."""

    def __init__(self) -> None:
        # Imported here so that only the workers, not the driver, spend the time to import torch.
        import torch

        from benchmarks.baseline_models import NaiveSlidingWindow
        from egmodel.checkpoint import load_checkpoint
        from egmodel.devices import supports_bf16

        torch.set_num_threads(1)
        checkpoint = load_checkpoint()
        dtype = torch.bfloat16 if supports_bf16(torch.device("cpu")) else torch.float32
        self.predictor = NaiveSlidingWindow(checkpoint.build_model(), checkpoint.config.sliding_window, dtype)

    def extract_items(self, image: Image.Image) -> list[dict]:
        """Return the class index, COCO RLE mask, area and box of each class in `image`."""
        label_map = np.asfortranarray(self.predictor.predict_label_map(image))
        pixel_counts = np.bincount(label_map.ravel("K"))
        pixel_counts[BACKGROUND_INDEX] = 0
        items = []
        for class_index in np.flatnonzero(pixel_counts).tolist():
            rle = coco_mask.encode((label_map == class_index).view(np.uint8))
            box = dict(zip(BOX_FIELDS, coco_mask.toBbox(rle).tolist(), strict=True))
            area = int(coco_mask.area(rle))
            items.append({"label": class_index, "mask": rle["counts"].decode(), "area": area, **box})
        return items

    def __call__(self, batch: dict) -> dict:
        items = [self.extract_items(Image.fromarray(pixels)) for pixels in batch["image"]]
        return {"path": batch["path"], "items": items}


def run_ray_data(source: str, output: str) -> None:
    os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(16)}
    import ray

    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as temporary_directory:
        start_local_cluster(Path(temporary_directory))
        actor_pool = ray.data.ActorPoolStrategy(size=CORE_COUNT)
        images = ray.data.read_images(source, mode="RGB", include_paths=True, num_cpus=0.25)
        # Each actor reserves half a core, so that Ray can also schedule the read and write tasks.
        results = images.map_batches(Segmenter, batch_size=BATCH_SIZE, compute=actor_pool, num_cpus=0.5)
        results.write_parquet(output, ray_remote_args={"num_cpus": 0.25})
        ray.shutdown()


def run_daft(source: str, output: str) -> None:
    os.environ |= {"DO_NOT_TRACK": "1", "DAFT_PROGRESS_BAR": "0"}
    import daft
    from daft import DataType

    item_fields = {"label": DataType.int64(), "mask": DataType.string(), "area": DataType.int64()}
    item_fields |= dict.fromkeys(BOX_FIELDS, DataType.float64())

    @daft.cls(max_concurrency=CORE_COUNT, use_process=True)
    class DaftSegmenter(Segmenter):
        @daft.method.batch(return_dtype=DataType.list(DataType.struct(item_fields)), batch_size=BATCH_SIZE)
        def __call__(self, files):
            from benchmarks.baseline_models import decode_rgb

            return [self.extract_items(decode_rgb(data)) for data in files.to_pylist()]

    files = daft.from_glob_path(f"{source}/*.jpg").into_batches(BATCH_SIZE)
    results = files.select("path", items=DaftSegmenter()(daft.col("path").download()))
    results.write_parquet(output)


BASELINES = {"ray": run_ray_data, "daft": run_daft}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("framework", choices=BASELINES)
    parser.add_argument("source", help="a directory of JPEGs")
    parser.add_argument("output", help="the directory to write Parquet files to")
    arguments = parser.parse_args()

    os.environ |= LOCAL_CLUSTER_ENVIRONMENT
    BASELINES[arguments.framework](arguments.source, arguments.output)


if __name__ == "__main__":
    main()
