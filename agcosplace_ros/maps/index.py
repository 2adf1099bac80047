"""Nearest-neighbour search over view descriptors: exact on a site, and in stages on a region.

With c the map's mean descriptor, q.x = (q - c).(x - c) + c.x + a constant. Each entry keeps c.x
and the sign bits of x - c in memory, which estimate that sum. The best estimates are then ranked
by the full descriptors, which stay on disk. Nothing is trained, so views can be added at any time.
"""

import math
from collections.abc import Callable, Iterable
from functools import cached_property

import faiss
import numpy as np

from agcosplace_ros.core.geo import Array

MAX_EXACT_ENTRY_COUNT = 8192
"""Their descriptors take 16 MB, and an exact search is then quicker than a staged one."""
HAMMING_FRACTION = 0.02
"""Of the entries, kept by the first stage. On generated ground, 90% of the exact five best were
in its best 0.5%."""
MIN_SHORTLIST = 768
"""Kept by the second stage, whose best 0.08% held the same 90%."""
SHORTLIST_FACTOR = 3
"""Over the number of views requested, which have up to two entries each."""
BYTE_SIGNS = 2 * np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1).astype("f4") - 1
CENTRE_PRIOR_COUNT = 20
"""Shrinks the mean of a few descriptors towards zero, so that it also suits views added later."""


def estimate_descriptor_centre(batches: Iterable[Array]) -> Array:
    sums, counts = zip(*((b.sum(axis=0, dtype=float), len(b)) for b in batches), strict=True)
    return np.round(np.sum(sums, axis=0) / (sum(counts) + CENTRE_PRIOR_COUNT), 5).astype("f4")


def compute_binary_codes(descriptors: Array, centre: Array) -> Array:
    """Return the sign bits about `centre`, padded to whole 64-bit words."""
    codes = np.packbits(descriptors > centre, axis=1)
    return np.pad(codes, ((0, 0), (0, -codes.shape[1] % 8)))


def compute_view_ranks(entries: Array, view_count: int) -> dict[int, int]:
    """Map each view in the ranked `entries` to the rank of its best entry, best first."""
    ranks: dict[int, int] = {}
    for rank, entry in enumerate(entries.tolist()):
        if entry >= 0:  # Faiss pads a short result with -1.
            ranks.setdefault(entry % view_count, rank)
    return ranks


class Index:
    """A view has one entry, or several in a row. `entry_views` gives the view of each,
    `codes` its binary code, and `projections` its dot product with `centre`."""

    def __init__(
        self,
        entry_views: Array,
        codes: Array,
        projections: Array,
        centre: Array,
        read_descriptors: Callable[[Array], Array],
    ) -> None:
        if codes.shape != (len(entry_views), compute_binary_codes(centre[None], centre).shape[1]):
            raise ValueError("the codes do not match the entries")
        self.centre = centre
        self._entry_views, self._codes = entry_views, codes
        self._projections, self._read_descriptors = projections, read_descriptors
        self._radii = np.sqrt(np.maximum(1 + centre @ centre - 2 * projections, 0))
        starts = np.flatnonzero(np.diff(entry_views, prepend=-1))
        self._first_entries = np.empty(len(starts), np.int32)
        self._first_entries[entry_views[starts]] = starts
        self.entry_counts = np.bincount(entry_views).astype(np.uint8)

    def search(
        self, descriptor: Array, count: int, views: Array | None = None
    ) -> list[tuple[int, float]]:
        """Return up to `count` views with their cosine similarity, best first.

        With `views`, only those are ranked.
        """
        entries = None if views is None else self._list_entries(views)
        if len(self._entry_views) <= MAX_EXACT_ENTRY_COUNT:
            entries = np.arange(len(self._entry_views)) if entries is None else entries
            similarities = (self._all_descriptors @ descriptor)[entries]
        else:
            size = max(MIN_SHORTLIST, SHORTLIST_FACTOR * count)
            entries = self._select_by_hamming(descriptor, size) if entries is None else entries
            if not len(entries := self._select_by_signs(descriptor, entries, size)):
                return []
            similarities = self._read_descriptors(entries) @ descriptor
        order = np.argsort(-similarities, kind="stable")[: SHORTLIST_FACTOR * count]
        ranks = compute_view_ranks(self._entry_views[entries[order]], len(self.entry_counts))
        return [(view, float(similarities[order[rank]])) for view, rank in ranks.items()][:count]

    def read_view_descriptors(self, views: Array) -> Array:
        """Return every descriptor of `views`, in their order."""
        return self._read_descriptors(self._list_entries(views))

    @cached_property
    def _all_descriptors(self) -> Array:
        return self._read_descriptors(np.arange(len(self._entry_views)))

    def _select_by_hamming(self, descriptor: Array, min_count: int) -> Array:
        """The fraction of bits that differ estimates the angle about the centre."""
        query, (count, byte_count) = (
            compute_binary_codes(descriptor[None], self.centre),
            self._codes.shape,
        )
        distances = np.empty(count, np.int32)
        pointers = [faiss.swig_ptr(array) for array in (query, self._codes, distances)]
        faiss.hammings(*pointers[:2], 1, count, byte_count, pointers[2])  # type: ignore[attr-defined]
        cosines = np.cos(np.pi * np.arange(8 * byte_count + 1) / len(descriptor))
        products = (cosines * np.linalg.norm(descriptor - self.centre)).astype(np.float32)
        estimates = products[distances] * self._radii + self._projections
        fraction = min(max(HAMMING_FRACTION, 8 * min_count / count), 1)
        threshold = np.quantile(estimates[::16], 1 - fraction) if fraction < 1 else -np.inf
        return np.flatnonzero(estimates >= threshold)

    def _select_by_signs(self, descriptor: Array, entries: Array, count: int) -> Array:
        """Score the query, unquantized, against the signs of each entry, a byte at a time."""
        if len(entries) <= count:
            return entries
        offset = np.pad(descriptor - self.centre, (0, 8 * self._codes.shape[1] - len(descriptor)))
        tables, sums = offset.reshape(-1, 8) @ BYTE_SIGNS.T, np.zeros(len(entries), np.float32)
        for table, column in zip(tables, self._codes[entries].T, strict=True):
            sums += table[column]
        # A normal component's mean magnitude is sqrt(2 / pi) of its root mean square.
        products = sums * self._radii[entries] * math.sqrt(math.pi / 2 / len(descriptor))
        estimates: Array = products + self._projections[entries]
        best: Array = np.argpartition(-estimates, count)[:count]
        return np.sort(entries[best])

    def _list_entries(self, views: Array) -> Array:
        views = np.asarray(views, int)
        counts = self.entry_counts[views].astype(int)
        offsets = np.cumsum(counts) - counts
        return np.repeat(self._first_entries[views] - offsets, counts) + np.arange(counts.sum())
