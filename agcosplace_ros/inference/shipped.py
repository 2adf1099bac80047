"""The path of the shipped model."""

from pathlib import Path


def get_shipped_weights_path() -> Path:
    """The models directory is inside an installed package, and next to it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    installed = package / "models"
    return (installed if installed.is_dir() else package.parent / "models") / "aerial.safetensors"
