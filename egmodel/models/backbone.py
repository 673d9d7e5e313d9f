"""The dilated ResNet backbone."""

from typing import NamedTuple

from torch import Tensor
from torchvision.models import resnet

BLOCKS_AND_DEPTHS = {
    "resnet18": (resnet.BasicBlock, [2, 2, 2, 2]),
    "resnet34": (resnet.BasicBlock, [3, 4, 6, 3]),
    "resnet50": (resnet.Bottleneck, [3, 4, 6, 3]),
}


class BackboneFeatures(NamedTuple):
    """The output of each stage, (n, channels, h, w). As in the paper, the stem is the first stage."""

    stage2: Tensor  # stride 4
    stage3: Tensor  # stride 8
    stage4: Tensor  # this and the next are at the output stride
    stage5: Tensor


class DilatedResNet(resnet.ResNet):
    """A ResNet whose last strides are replaced by dilation. Its parameters have torchvision's names.

    Args:
        name: A key of `BLOCKS_AND_DEPTHS`.
        output_stride: 8, as in the paper, or 16.
    """

    def __init__(self, name: str, output_stride: int = 8) -> None:
        block, depths = BLOCKS_AND_DEPTHS[name]
        super().__init__(block, depths, num_classes=1)
        del self.avgpool, self.fc
        self.stage2_channels = 64 * block.expansion
        self.stage3_channels = 128 * block.expansion
        self.stage4_channels = 256 * block.expansion
        self.stage5_channels = 512 * block.expansion

        # torchvision's `replace_stride_with_dilation` does not support the basic block.
        dilation = 1
        for stage, native_stride in ((self.layer3, 16), (self.layer4, 32)):
            stride = 2 if native_stride <= output_stride else 1
            first, *rest = (conv for conv in stage.modules() if getattr(conv, "kernel_size", None) == (3, 3))
            first.stride = stage[0].downsample[0].stride = (stride, stride)
            first.dilation = first.padding = (dilation, dilation)
            dilation *= 2 // stride
            for conv in rest:
                conv.dilation = conv.padding = (dilation, dilation)

    def forward(self, images: Tensor) -> BackboneFeatures:
        """Return the features of normalized (n, 3, height, width) `images`."""
        stem = self.maxpool(self.relu(self.bn1(self.conv1(images))))
        stage2 = self.layer1(stem)
        stage3 = self.layer2(stage2)
        stage4 = self.layer3(stage3)
        return BackboneFeatures(stage2, stage3, stage4, self.layer4(stage4))
