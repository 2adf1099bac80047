"""The resumable state of one build."""

from dataclasses import dataclass

from agcosplace_ros.maps.storage.blocks import Block, BlockStore
from agcosplace_ros.maps.store import Map


@dataclass(frozen=True)
class Workspace:
    store: BlockStore
    """The map's new blocks, under their final keys, and intermediate results under other keys."""
    base: Map | None
    """The map that is being added to."""
    thread_count: int

    def read_block(self, key: str) -> Block | None:
        """Return a block of the finished map: the new one, or else the base map's."""
        return self.store.get(key) or (self.base.read_block(key) if self.base else None)
