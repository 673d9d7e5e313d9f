import json
from pathlib import Path

from egmodel.checkpoint import Checkpoint, load_checkpoint
from egmodel.classes import CFPD_CLASSES
from pipelines.datasets.tags import read_boxes, read_tag_manifest
from scripts.build_model import build_config, build_release_checkpoint

DATA_FILES = {
    "shop/categories.csv": "category,product_labels,other_labels\nTops,t-shirt blouse,skin jeans\nRings,,\n",
    "shop/products.csv": "image,category,split\ntop,Tops,train\nring,Rings,train\nv,Tops,val\nt,Tops,test\n",
    "cfpd-boxes/boxes.csv": "image,name,x_min,y_min,x_max,y_max\na.webp,pants,1,2,3,4\n",
    "flat-lays-extra/polo/polo.webp": "",
    **{f"flat-lays/shoes/{index:02d}.jpg": "" for index in range(11)},
}


def get_names(indices):
    return [CFPD_CLASSES[index] for index in indices]


def test_manifests_list_only_training_images(tmp_path):
    for name, text in DATA_FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    config = build_config(tmp_path, tmp_path / "build")
    labels = {
        Path(image.id).stem: (list(map(get_names, image.items)), get_names(image.other_classes))
        for image in read_tag_manifest(config.tags, CFPD_CLASSES)
    }
    assert labels == {
        "top": ([["t-shirt", "blouse"]], ["skin", "jeans"]),
        "ring": ([], []),
        "00": ([["shoe"]], []),
        "polo": ([["t-shirt"]], []),
    }
    (image,) = read_boxes(config.boxes, CFPD_CLASSES)
    assert {"jeans", "pants", "legging"}.intersection(get_names(image.other_classes)) == {"legging"}


def test_release_checkpoint_is_smaller_and_has_no_local_path(tmp_path):
    bundled = load_checkpoint()
    card = {"data": {"dataset": f"{tmp_path}/ccp (CCP)", "train images": 3}, "start": f"{tmp_path}/weights"}
    trained = Checkpoint.create(bundled.build_model(), bundled.config, bundled.calibration, card)
    release = build_release_checkpoint(trained)
    assert str(tmp_path) not in json.dumps(release.card)
    assert release.card["data"]["train images"] == 3
    assert release.calibration == bundled.calibration
    assert len(release.data) < 0.75 * len(trained.data)
