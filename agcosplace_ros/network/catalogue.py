"""The nine models of the paper's tables, by name. This module needs no torch."""

from agcosplace_ros.network.architecture import Architecture

MODELS = {
    "ResNet18": Architecture("resnet18", attention=False),
    "AGResNet18": Architecture("resnet18"),
    "PE+AGResNet18": Architecture("resnet18", position_encoding=True),
    "ResNet50": Architecture("resnet50", attention=False),
    "AGResNet50": Architecture("resnet50"),
    "ResNet101": Architecture("resnet101", attention=False),
    "AGResNet101": Architecture("resnet101"),
    "VGG16": Architecture("vgg16", attention=False),
    "AGVGG16": Architecture("vgg16"),
}


def normalize_model_name(name: str) -> str:
    """Return the key of `MODELS` that matches ignoring case and punctuation, or else `name`."""
    letters = "".join(filter(str.isalnum, name.lower()))
    return next((known for known in MODELS if known.lower().replace("+", "") == letters), name)


def format_model_name(architecture: Architecture) -> str:
    backbone = architecture.backbone.upper().replace("RESNET", "ResNet")
    name = "PE+" * architecture.position_encoding + "AG" * architecture.attention + backbone
    return name + " with local features" * architecture.local_features
