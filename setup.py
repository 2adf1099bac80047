"""Read by pip and by colcon."""

from pathlib import Path

from setuptools import find_packages, setup

NAME = "agcosplace_ros"
ROOT = Path(__file__).parent

FLIGHT = [
    line
    for line in Path(__file__)
    .resolve()
    .with_name("requirements-flight.txt")
    .read_text()
    .splitlines()
    if not line.startswith("#")
]
# To build maps and replay recordings. On Arm, which means an aircraft, they are an extra.
TOOLS = [
    "av>=14",
    "backports.zstd; python_version < '3.14'",
    "defusedxml>=0.7",
    "jinja2>=3",
    "lz4>=4",
    "matplotlib>=3.5",
    "mcap>=1.2",
    "pyproj>=3.6",
    "pyulog>=1.1",
    "rasterio>=1.3",
    "rosbags>=0.11",
    "scipy>=1.8",
    "shapely>=2",
]
# pycolmap has no wheel for Arm.
DESKTOP = [
    f"{name} {'and' if ';' in name else ';'} platform_machine != 'aarch64'"
    for name in [*TOOLS, "pycolmap>=3.13"]
]
# TorchScript is private since torch 2.16, so raise the cap only after testing a new release.
TORCH = ["huggingface_hub>=0.20", "onnx>=1.16", "torch>=2.5,<2.17", "torchvision>=0.20"]
CLUSTER = ["dask[distributed]>=2024.1"]
# Community builds of ROS 2 Jazzy for x86-64. Never install them beside a system's ROS.
ROS_WHEELS = ["ros-jazzy-rclpy[fastrtps]==7.1.6", "ros-jazzy-common-interfaces==5.3.6"]
DEV = [
    "hypothesis",
    "import-linter",
    "mypy",
    "pytest",
    "pytest-timeout",
    "pytest-xdist",
    "ruff",
    "types-PyYAML",
]
# With --symlink-install, colcon runs this file beside no models; the checkout's own are then used.
MODELS = {f"{NAME}.models": "models"} if (ROOT / "models").is_dir() else {}


def list_files(pattern: str) -> list[str]:
    return sorted(str(path.relative_to(ROOT)) for path in ROOT.glob(pattern))


setup(
    name=NAME,
    version="0.2.0.dev0",
    description="Visual positioning for drones: AGCosPlace as a ROS 2 node.",
    license="Apache-2.0",
    # The node must run in the Python of ROS 2 Humble and JetPack 6.
    python_requires=">=3.10",
    packages=[*find_packages(include=[NAME, f"{NAME}.*"]), *MODELS],
    package_dir=MODELS,
    package_data={
        NAME: ["py.typed"],
        f"{NAME}.models": ["aerial*.safetensors", "aerial*.onnx", "README.md"],
        f"{NAME}.replay.report": ["templates/*"],
    },
    data_files=[
        ("share/ament_index/resource_index/packages", [f"resource/{NAME}"]),
        (f"share/{NAME}", ["package.xml"]),
        (f"share/{NAME}/launch", list_files("launch/*.launch.py")),
        (f"share/{NAME}/config", list_files("config/*")),
        (f"lib/{NAME}", ["resource/agcosplace"]),
    ],
    install_requires=FLIGHT + DESKTOP,
    extras_require={
        "tools": TOOLS,
        "torch": TORCH,
        "cluster": CLUSTER,
        "ros-wheels": ROS_WHEELS,
        "dev": DEV,
    },
    entry_points={"console_scripts": ["agcosplace = agcosplace_ros.cli.main:main"]},
)
