"""Checks that ROS can be imported, for a one-line error in place of a traceback."""

import os
from importlib import metadata

from agcosplace_ros.core.errors import InputError


def require_ros() -> None:
    try:
        import rclpy.node  # noqa: F401
        import sensor_msgs.msg  # noqa: F401
    except ImportError as error:
        raise InputError(
            f"ROS 2 cannot be imported ({str(error).splitlines()[0]}). Source its setup.bash or, "
            "on a computer without ROS, run pip install '.[ros-wheels]' in the checkout."
        ) from error


def describe_ros() -> str:
    distro = os.environ.get("ROS_DISTRO")
    if distro and any(metadata.distributions(name="ros-wheels-bootstrapper")):
        raise InputError(
            f"ROS {distro} is sourced, and this environment also has the ROS wheels. "
            "Make a new one without the ros-wheels extra."
        )
    require_ros()
    from rclpy.utilities import get_rmw_implementation_identifier

    domain = os.environ.get("ROS_DOMAIN_ID", "0")
    return f"{distro or 'pip wheels'}, {get_rmw_implementation_identifier()}, domain {domain}"
