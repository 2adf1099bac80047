"""AGCosPlace: backbone, attentional layer, aggregation."""

import torch
from torch import Tensor, nn

from agcosplace_ros.network.aggregation import build_aggregation
from agcosplace_ros.network.architecture import IMAGENET_MEAN, IMAGENET_STD, Architecture
from agcosplace_ros.network.attention import AttentionalLayer, PositionEncoding
from agcosplace_ros.network.backbones import BACKBONES, build_backbone
from agcosplace_ros.network.local_head import LocalHead


class Normalize(nn.Module):
    """(B, H, W, 3) RGB from 0 to 255, to the (B, 3, H, W) input that ImageNet weights expect."""

    mean: Tensor
    deviation: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name, values in ("mean", IMAGENET_MEAN), ("deviation", IMAGENET_STD):
            self.register_buffer(name, 255 * torch.tensor(values).view(3, 1, 1), persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        return (pixels.permute(0, 3, 1, 2).to(self.mean.dtype) - self.mean) / self.deviation


class AGCosPlace(nn.Module):
    """Normalised (B, 3, H, W) images to (B, descriptor_width) unit descriptors."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        channels = BACKBONES[architecture.backbone].channels
        self.backbone = build_backbone(architecture.backbone)
        self.position = (
            PositionEncoding(channels) if architecture.position_encoding else nn.Identity()
        )
        self.attention = AttentionalLayer(channels) if architecture.attention else nn.Identity()
        self.aggregation = build_aggregation(channels, architecture.descriptor_width)
        self.local = LocalHead(architecture.feature_layout) if architecture.local_features else None
        self.extra_metadata: dict[str, str] = {}
        """Other entries of the weights file's header, such as thresholds; saved unchanged."""

    def forward(self, images: Tensor) -> Tensor:
        return self._aggregate_features(self.backbone(images))

    def compute_local_features(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the coarse and fine feature maps; see `LocalHead`."""
        return self._run_to_layer3(images)[1:]

    def compute_all_features(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return descriptors, coarse and fine features from one pass, for training."""
        layer3, coarse, fine = self._run_to_layer3(images)
        return self._aggregate_features(self.backbone[7](layer3)), coarse, fine

    def _run_to_layer3(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        assert self.local is not None
        layer1 = images
        for layer in list(self.backbone)[:5]:
            layer1 = layer(layer1)
        layer2 = self.backbone[5](layer1)
        layer3 = self.backbone[6](layer2)
        coarse, fine = self.local(layer1, layer2, layer3)
        return layer3, coarse, fine

    def _aggregate_features(self, features: Tensor) -> Tensor:
        return self.aggregation(self.attention(self.position(features)))


class InferenceModule(nn.Module):
    """The `descriptor` or `matcher` part with its preprocessing. Feature maps are (B, h, w, C)."""

    def __init__(self, model: AGCosPlace, part: str) -> None:
        super().__init__()
        self.normalize = Normalize()
        self.model = model
        self.part = part
        self.eval()

    def forward(self, pixels: Tensor) -> Tensor | tuple[Tensor, ...]:
        images = self.normalize(pixels)
        if self.part == "descriptor":
            return self.model(images)
        feature_maps = self.model.compute_local_features(images)
        return tuple(feature_map.permute(0, 2, 3, 1) for feature_map in feature_maps)
