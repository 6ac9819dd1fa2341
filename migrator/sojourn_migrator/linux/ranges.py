"""Sets of addresses or file offsets, stored as ranges."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator

Range = tuple[int, int]  # The start is included, and the end is not.
EVERYWHERE = 0, 1 << 56


class Ranges:
    """A set of addresses, stored as the sorted starts and ends of the fewest ranges that cover it."""

    def __init__(self, ranges: Iterable[Range] = ()) -> None:
        self._edges: list[int] = []
        self.update(ranges)

    @classmethod
    def load(cls, data: bytes) -> "Ranges":
        ranges = cls()
        ranges._edges = array("Q", data).tolist()
        return ranges

    def copy(self) -> "Ranges":
        result = Ranges()
        result._edges = self._edges.copy()
        return result

    def dump(self) -> bytes:
        """Return the starts and ends as 64-bit words. native/preload_lazy_pages.c reads this format too."""
        return array("Q", self._edges).tobytes()

    def __iter__(self) -> Iterator[Range]:
        return zip(self._edges[::2], self._edges[1::2], strict=True)

    def __bool__(self) -> bool:
        return bool(self._edges)

    def __and__(self, other: "Ranges") -> "Ranges":
        if self._edges == other._edges:
            return self.copy()
        few, many = sorted((self, other), key=lambda ranges: len(ranges._edges))
        result = Ranges()
        for start, end in few:
            result._edges += many._clipped(start, end)
        return result

    def __or__(self, other: "Ranges") -> "Ranges":
        few, many = sorted((self, other), key=lambda ranges: len(ranges._edges))
        result = many.copy()
        result.update(few)
        return result

    def __sub__(self, other: "Ranges") -> "Ranges":
        if self._edges == other._edges:
            return Ranges()
        outside = Ranges()
        outside._edges = [-1, *other._edges, 1 << 64]
        return self & outside

    @property
    def size_bytes(self) -> int:
        return sum(self._edges[1::2]) - sum(self._edges[::2])

    def add(self, start: int, end: int) -> None:
        self._set(start, end, 1)

    def remove(self, start: int, end: int) -> None:
        self._set(start, end, 0)

    def update(self, ranges: Iterable[Range]) -> None:
        edges = self._edges
        for start, end in ranges:
            # This is the fast path. Ranges mostly come in ascending order, by the ten thousand and during a freeze.
            if edges and edges[-1] < start < end:
                edges += start, end
            else:
                self._set(start, end, 1)

    def within(self, start: int, end: int, limit: int | None = None) -> list[Range]:
        """Return the parts of the set between `start` and `end`, or only the first `limit` of them."""
        edges = self._clipped(start, end, limit)
        return list(zip(edges[::2], edges[1::2], strict=True))

    def _clipped(self, start: int, end: int, limit: int | None = None) -> list[int]:
        low, high = bisect_right(self._edges, start), bisect_left(self._edges, end)
        if limit is not None:
            high = min(high, low - low % 2 + 2 * limit)
        return [start] * (low % 2) + self._edges[low:high] + [end] * (high % 2) if start < end else []

    def _set(self, start: int, end: int, inside: int) -> None:
        if start < end:
            low, high = bisect_left(self._edges, start), bisect_right(self._edges, end)
            self._edges[low:high] = [start] * (low % 2 != inside) + [end] * (high % 2 != inside)


def split_aligned(ranges: Iterable[Range], step: int) -> Iterator[Range]:
    """Yield the ranges, split at every multiple of `step`."""
    for start, end in ranges:
        at = start
        while at < end:
            yield at, (at := min(end, at - at % step + step))
