"""EG-ResNet.

Wang, Hu, Zhu, Ye, Qin and Shi, "Residual Network with Enhanced Positional Attention and Global Prior for
Clothing Parsing". docs/model.md lists where we had to interpret the paper.
"""

from torch import Tensor, nn

from egmodel.config import ArchitectureConfig
from egmodel.models.backbone import DilatedResNet
from egmodel.models.decoder import EdgeDecoder
from egmodel.models.heads import EPAM, GPM, POOL_SIZES
from egmodel.models.layers import resize_bilinear

DECODER_WIDTHS = (64, 48)  # at strides 8 and 4


class EGResNet(nn.Module):
    """A dilated ResNet, row attention (EPAM), global priors (GPM), an optional decoder and a classifier."""

    def __init__(self, architecture: ArchitectureConfig, class_count: int) -> None:
        super().__init__()
        self.backbone = backbone = DilatedResNet(architecture.backbone, architecture.output_stride)
        self.epam = EPAM(backbone.stage4_channels, backbone.stage5_channels) if architecture.epam else None
        self.gpm = GPM(backbone.stage5_channels, architecture.width, POOL_SIZES if architecture.gpm else ())
        skip_channels = (backbone.stage3_channels, backbone.stage2_channels)
        self.decoder = (
            EdgeDecoder(architecture.width, skip_channels, DECODER_WIDTHS) if architecture.decoder else None
        )
        self.classifier = nn.Conv2d(
            DECODER_WIDTHS[-1] if self.decoder else architecture.width, class_count, 1
        )

    def forward(self, images: Tensor) -> Tensor:
        """Return (n, classes, height, width) logits for normalized (n, 3, height, width) `images`."""
        logits, _ = self.compute_logits_and_features(images)
        return resize_bilinear(logits, images.shape[2:])

    def compute_logits_and_features(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits before their last upsampling, and the features of the backbone's last stage."""
        stages = self.backbone(images)
        features = stages.stage5
        if self.epam is not None:
            features = features * self.epam(stages.stage4)
        features = self.gpm(features)
        if self.decoder is not None:
            features = self.decoder(features, [stages.stage3, stages.stage2])
        return self.classifier(features), stages.stage5
