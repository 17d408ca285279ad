"""Where the newest entry of each item lies among a folder's packs, in 24 bytes for an item."""

import bisect
from typing import Any

import numpy as np

ROW = np.dtype([("tag", "<u8"), ("place", "<u4", 4)])
TURN, PACK, OFFSET, SIZE = range(4)  # of a place. Of two places for one tag, the greater is the newer.
NOWHERE = [0, 0, 0, 0]

_MOST_RECENT = 1 << 13


class Index:
    """Sorted arrays, and a dict of the latest few rows, as the arrays must be copied to take in more."""

    def __init__(self) -> None:
        self._tags, self._places = np.empty(0, np.uint64), np.empty((0, 4), np.uint32)
        self._recent: dict[int, list[int]] = {}

    def find(self, tags: list[int]) -> list[list[int]]:
        if len(tags) > 1 and len(self._recent) > len(self._tags) // 64:  # a merge then soon pays for itself
            self.everything()
        if len(tags) == 1 or not len(self._tags):
            return list(map(self._find_one, tags))
        wanted = np.array(tags, np.uint64)
        at = self._tags.searchsorted(wanted)
        is_there = self._tags.take(at, mode="clip") == wanted
        places = (self._places.take(at, 0, mode="clip") * is_there[:, None]).tolist()
        for row, tag in enumerate(tags) if self._recent else ():
            if tag in self._recent:
                places[row] = max(places[row], self._recent[tag])
        return places

    def _find_one(self, tag: int) -> list[int]:
        tags: Any = self._tags.data  # for one tag, NumPy's own search takes several times as long
        at, recent = bisect.bisect_left(tags, tag), self._recent.get(tag, NOWHERE)
        return max(self._places[at].tolist(), recent) if at < len(tags) and tags[at] == tag else recent

    def add(self, rows: np.ndarray) -> None:
        if len(self._recent) + len(rows) > _MOST_RECENT:
            self._merge(rows)
            return
        for tag, place in zip(rows["tag"].tolist(), rows["place"].tolist()):
            self._recent[tag] = max(place, self._recent.get(tag, NOWHERE))

    def drop(self, packs: set[int]) -> None:
        tags, places = self.everything()
        stays = ~np.isin(places[:, PACK], list(packs))
        self._tags, self._places = tags[stays], places[stays]

    def everything(self) -> tuple[np.ndarray, np.ndarray]:
        """The tags and their places."""
        if self._recent:
            self._merge(np.empty(0, ROW))
        return self._tags, self._places

    def _merge(self, rows: np.ndarray) -> None:
        rows = np.concatenate([np.array(list(self._recent.items()), ROW), rows])
        rows = rows[np.lexsort((*rows["place"].T[::-1], rows["tag"]))]
        rows = rows[np.append(rows["tag"][1:] != rows["tag"][:-1], True)]
        tags, places, at = rows["tag"], rows["place"], self._tags.searchsorted(rows["tag"])
        is_new = at == self._tags.searchsorted(tags, "right")
        known, rivals = at[~is_new], places[~is_new]
        is_newer = _rank(rivals) >= _rank(self._places[known])  # a pack's rows come in their order
        self._places[known[is_newer]] = rivals[is_newer]
        self._tags, self._places, self._recent = (
            np.insert(self._tags, at[is_new], tags[is_new]),
            np.insert(self._places, at[is_new], places[is_new], 0),
            {},
        )


def _rank(places: np.ndarray) -> np.ndarray:
    return places[:, TURN].astype(np.uint64) << np.uint64(32) | places[:, PACK]
