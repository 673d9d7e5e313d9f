"""Image decoding, labelled samples and generated images. Does not import torch."""
