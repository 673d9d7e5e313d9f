from dataclasses import replace

import numpy as np
import torch

from egmodel.config import PRESETS, PostprocessingConfig
from egmodel.postprocessing.batched_rle import ColumnIndex
from egmodel.postprocessing.cleanup import remove_small_components
from egmodel.postprocessing.upsampling import upsample_argmax


def test_small_and_low_confidence_components_are_merged_into_neighbors():
    probabilities = np.tile(np.array([0.97, 0.01, 0.01, 0.01], np.float32), (40, 40, 1))
    probabilities[5:30, 5:30] = 0.02, 0.9, 0.04, 0.04  # a garment
    probabilities[10:16, 10:16] = 0.01, 0.4, 0.45, 0.14  # low confidence, inside the garment
    probabilities[20:26, 20:26] = 0.01, 0.04, 0.01, 0.94  # high confidence, inside the garment
    probabilities[35, 35] = 0.01, 0.01, 0.97, 0.01  # below min_area
    probabilities[32:38, 5:15] = 0.02, 0.3, 0.28, 0.4  # low confidence, but its neighbor is improbable
    expected = np.zeros((40, 40))
    expected[5:30, 5:30] = 1
    expected[20:26, 20:26] = 3
    expected[32:38, 5:15] = 3

    logits = torch.from_numpy(probabilities).log()[None]
    label_map = upsample_argmax(logits, ColumnIndex([(40, 40)], logits.device))
    config = PostprocessingConfig(min_area=0.002, min_confidence=0.5, min_neighbor_probability=0.1)
    (cleaned_map,) = remove_small_components(
        label_map, logits, replace(PRESETS["compact"], postprocessing=config)
    ).to_maps()
    assert (cleaned_map.to_array() == expected).all()


def test_split_garment_gets_one_label_and_layers_keep_theirs():
    classes = ("background", "t-shirt", "blouse", "blazer", "skin")
    probabilities = np.tile(np.array([0.96, 0.01, 0.01, 0.01, 0.01], np.float32), (40, 40, 1))
    probabilities[5:30, 10:20] = 0.01, 0.51, 0.46, 0.01, 0.01  # the torso of a top
    probabilities[5:30, 0:6] = 0.01, 0.3, 0.67, 0.01, 0.01  # its sleeve, which does not touch the torso
    probabilities[5:30, 20:24] = 0.01, 0.08, 0.01, 0.89, 0.01  # a blazer over it
    probabilities[32:38, 10:20] = 0.01, 0.3, 0.01, 0.01, 0.67  # skin is no garment
    expected = np.zeros((40, 40))
    expected[5:30, 10:20] = expected[5:30, 0:6] = 2
    expected[5:30, 20:24] = 3
    expected[32:38, 10:20] = 4

    # The second image has only the torso, whose label must not depend on the first image.
    torso_only = probabilities.copy()
    torso_only[:, :8] = probabilities[0, 0]
    logits = torch.from_numpy(np.stack([probabilities, torso_only])).log()
    label_map = upsample_argmax(logits, ColumnIndex([(40, 40)] * 2, logits.device))
    postprocessing = PostprocessingConfig(min_confidence=0, min_confusion=0.2)
    config = replace(PRESETS["compact"], classes=classes, postprocessing=postprocessing)
    first, second = remove_small_components(label_map, logits, config).to_maps()
    assert (first.to_array() == expected).all()
    assert (second.to_array()[5:30, 10:20] == 1).all()
