"""The node's lifecycle: start ROS, read the settings, open the map, spin, and stop cleanly."""

import signal
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any

import rclpy
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node
from rclpy.signals import SignalHandlerOptions

from agcosplace_ros.core.configuration import NODE_NAME
from agcosplace_ros.core.errors import InputError
from agcosplace_ros.ros.parameters import read_settings, split_params_files


@contextmanager
def open_ros_node(name: str, ros_args: Sequence[str] = (), **options: Any) -> Iterator[Node]:
    """Yield a node with its own context, which stays valid after Ctrl-C for a final NO_FIX."""
    context = rclpy.Context()
    try:
        rclpy.init(
            args=["--ros-args", *ros_args],
            context=context,
            signal_handler_options=SignalHandlerOptions.NO,
        )
    except RuntimeError as error:
        cause = " ".join(str(error).split(", at ")[0].split())
        raise InputError(
            f"ROS did not start ({cause}). Check its arguments: a setting is -p NAME:=VALUE."
        ) from error
    node = Node(name, context=context, **options)
    try:
        yield node
    finally:
        node.destroy_node()
        context.shutdown()


def create_executor(node: Node) -> SingleThreadedExecutor:
    executor = SingleThreadedExecutor(context=node.context)
    executor.add_node(node)
    return executor


def run_node(ros_args: Sequence[str], flags: Mapping[str, Any]) -> None:
    ros_args, files = split_params_files(ros_args)
    with open_ros_node(
        NODE_NAME, ros_args, automatically_declare_parameters_from_overrides=True
    ) as node:
        settings = read_settings(node, files, flags)
        # Imported only now, so that DDS finds the camera while these load.
        from agcosplace_ros.localize.localizer import Localizer
        from agcosplace_ros.ros.map_swap import MapSwapService
        from agcosplace_ros.ros.node import LocalizerNode

        localizer = Localizer.open(settings.map_path, settings)
        stop = threading.Event()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda *_: stop.set())
        with closing(LocalizerNode(node, settings, localizer)) as running:
            MapSwapService(node, settings, running.replace_localizer)
            site_map = localizer.map
            node.get_logger().info(
                f"Map {site_map.path}: {len(site_map)} views, UTM zone {site_map.zone}, "
                f"{localizer.engine_name}. Waiting for {settings.image_topic}."
            )
            del localizer, site_map  # So that a swap frees this map.
            executor = create_executor(node)
            while not stop.is_set():
                with running.report_faults():
                    executor.spin_once()  # The watchdog timer returns control to signal handlers.
