"""The paper's four backbones, with the layer numbering of CosPlace checkpoints."""

from dataclasses import dataclass

import torchvision
from torch import nn


@dataclass(frozen=True)
class Backbone:
    channels: int
    frozen_layers: int
    """The number of leading layers that the paper freezes."""
    imagenet_repository: str


BACKBONES = {
    "resnet18": Backbone(512, 6, "timm/resnet18.tv_in1k"),
    "resnet50": Backbone(2048, 6, "timm/resnet50.tv_in1k"),
    "resnet101": Backbone(2048, 6, "timm/resnet101.tv_in1k"),
    # Not in the paper, but CosPlace publishes checkpoints of it.
    "resnet152": Backbone(2048, 6, "timm/resnet152.tv_in1k"),
    "vgg16": Backbone(512, 24, "timm/vgg16.tv_in1k"),
}

RESNET_LAYERS = ("conv1", "bn1", "relu", "maxpool", "layer1", "layer2", "layer3", "layer4")


def build_backbone(name: str) -> nn.Sequential:
    if name == "vgg16":
        layers = torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["D"])
        return nn.Sequential(*list(layers)[:-2])
    resnet = torchvision.models.get_model(name)
    return nn.Sequential(*(getattr(resnet, layer) for layer in RESNET_LAYERS))
