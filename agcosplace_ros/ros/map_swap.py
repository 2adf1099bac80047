"""Replacing the map of a running node, through its `map` parameter."""

import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from rcl_interfaces.msg import SetParametersResult
from rcl_interfaces.srv import SetParameters, SetParametersAtomically
from rclpy.callback_groups import ReentrantCallbackGroup
from rclpy.node import Node
from rclpy.parameter import Parameter
from rclpy.task import Future

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.localize.localizer import Localizer
from agcosplace_ros.ros.settings import MAP_PARAMETER, NodeSettings


class MapSwapService:
    """Answers a request only once its map has been loaded and verified.

    rclpy validates parameters on the executor's thread, where a load would hold up the IMU and GPS.
    So its two services are wrapped in coroutines, which first load the map on another thread.
    """

    def __init__(
        self, node: Node, settings: NodeSettings, on_loaded: Callable[[Localizer], None]
    ) -> None:
        self._node, self._settings, self._on_loaded = node, settings, on_loaded
        self._loaded: dict[str, Localizer | str] = {}
        """By path: the localizer, or the reason for refusal."""
        node.add_on_set_parameters_callback(self._apply_parameters)
        for service in list(node.services):
            if service.srv_type in (SetParameters, SetParametersAtomically):
                self._wrap_service(service)

    def _wrap_service(self, service: Any) -> None:
        async def set_parameters(request: Any, response: Any) -> Any:
            paths = [p.value.string_value for p in request.parameters if p.name == MAP_PARAMETER]
            self._loaded = {path: await self._start_loading(path) for path in paths}
            response = service.callback(request, response)
            self._loaded = {}
            return response

        self._node.destroy_service(service)
        self._node.create_service(
            service.srv_type,
            service.srv_name,
            set_parameters,
            qos_profile=service.qos_profile,
            callback_group=ReentrantCallbackGroup(),
        )

    def _start_loading(self, path: str) -> Future:
        future = Future(executor=self._node.executor)
        threading.Thread(
            target=lambda: future.set_result(self._load_map(path)), daemon=True
        ).start()
        return future

    def _load_map(self, path: str) -> Localizer | str:
        try:
            settings = replace(self._settings, map=path)
            localizer = Localizer.open(settings.map_path, settings)
            localizer.map.verify_checksums()
        except Exception as error:
            return str(error) if isinstance(error, InputError) else f"{path}: {error!r}"
        return localizer

    def _apply_parameters(self, parameters: list[Parameter]) -> SetParametersResult:
        for parameter in parameters:
            if parameter.name == MAP_PARAMETER:
                loaded = self._loaded.get(parameter.value, "Set map to the path of a map.")
                if isinstance(loaded, str):
                    self._node.get_logger().warning(f"The map is not replaced. {loaded}")
                    return SetParametersResult(successful=False, reason=loaded)
                self._on_loaded(loaded)
        return SetParametersResult(successful=True)
