"""The process group of a training run: one process, or those started by torchrun."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed, nn

from agcosplace_ros.core.errors import InputError

COLLECTIVE_TIMEOUT = timedelta(hours=2)
"""The other ranks wait while rank 0 validates."""


@dataclass(frozen=True)
class DistributedContext:
    rank: int
    world_size: int
    device: torch.device

    @property
    def is_main_process(self) -> bool:
        """Only rank 0 accesses the run directory, so machines need no shared file system."""
        return self.rank == 0

    def broadcast_value(self, value: Any) -> Any:
        values = [value]
        if self.world_size > 1:
            distributed.broadcast_object_list(values)
        return values[0]

    def compute_mean(self, value: Tensor) -> float:
        total = value.detach().clone()
        if self.world_size > 1:
            distributed.all_reduce(total)
        return total.item() / self.world_size

    def wrap_data_parallel(self, module: nn.Module, has_unused_parameters: bool) -> nn.Module:
        if self.world_size == 1:
            return module
        return nn.parallel.DistributedDataParallel(
            module, find_unused_parameters=has_unused_parameters
        )


@contextmanager
def open_distributed_context(cpu_only: bool) -> Iterator[DistributedContext]:
    rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    device = torch.device("cpu")
    if torch.cuda.is_available() and not cpu_only:
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        if device.index >= (gpu_count := torch.cuda.device_count()):
            raise InputError(
                f"This machine has {gpu_count} GPUs. Use --nproc-per-node {gpu_count}."
            )
        torch.cuda.set_device(device)
        torch.backends.cudnn.deterministic = True
    if world_size > 1:
        distributed.init_process_group(
            "nccl" if device.type == "cuda" else "gloo", timeout=COLLECTIVE_TIMEOUT
        )
    yield DistributedContext(rank, world_size, device)
    # After a failure this could block on the other ranks; torchrun terminates them instead.
    if world_size > 1:
        distributed.barrier()
        distributed.destroy_process_group()
