"""A set of addresses."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator

Range = tuple[int, int]  # from the first, and short of the second
EVERYWHERE = 0, 1 << 56


class Ranges:
    def __init__(self, ranges: Iterable[Range] = ()) -> None:
        self._edges: list[int] = []
        self.update(ranges)

    @classmethod
    def load(cls, data: bytes) -> "Ranges":
        ranges = cls()
        ranges._edges = array("Q", data).tolist()
        return ranges

    def copy(self) -> "Ranges":
        twin = Ranges()
        twin._edges = self._edges.copy()
        return twin

    def dump(self) -> bytes:
        """criu_preload.c reads this too."""
        return array("Q", self._edges).tobytes()

    def __iter__(self) -> Iterator[Range]:
        return zip(self._edges[::2], self._edges[1::2], strict=True)

    def __bool__(self) -> bool:
        return bool(self._edges)

    def __and__(self, other: "Ranges") -> "Ranges":
        if self._edges == other._edges:
            return self.copy()
        few, many = sorted((self, other), key=lambda ranges: len(ranges._edges))
        both = Ranges()
        for start, end in few:
            both._edges += many._clipped(start, end)
        return both

    def __or__(self, other: "Ranges") -> "Ranges":
        few, many = sorted((self, other), key=lambda ranges: len(ranges._edges))
        either = many.copy()
        either.update(few)
        return either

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
            if edges and edges[-1] < start < end:  # as they mostly come, by the ten thousand and in a freeze
                edges += start, end
            else:
                self._set(start, end, 1)

    def within(self, start: int, end: int, most: int | None = None) -> list[Range]:
        edges = self._clipped(start, end, most)
        return list(zip(edges[::2], edges[1::2], strict=True))

    def _clipped(self, start: int, end: int, most: int | None = None) -> list[int]:
        low, high = bisect_right(self._edges, start), bisect_left(self._edges, end)
        if most is not None:
            high = min(high, low - low % 2 + 2 * most)
        return [start] * (low % 2) + self._edges[low:high] + [end] * (high % 2) if start < end else []

    def _set(self, start: int, end: int, inside: int) -> None:
        if start < end:
            low, high = bisect_left(self._edges, start), bisect_right(self._edges, end)
            self._edges[low:high] = [start] * (low % 2 != inside) + [end] * (high % 2 != inside)


def cut(ranges: Iterable[Range], step: int) -> Iterator[Range]:
    """At every multiple of the step."""
    for start, end in ranges:
        at = start
        while at < end:
            yield at, (at := min(end, at - at % step + step))
