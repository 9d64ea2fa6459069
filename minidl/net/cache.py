"""What a net keeps between calls, within bounds. Each change is one operation on a dict, so threads need no lock."""

from collections.abc import Callable, Hashable
from typing import TypeVar

from minidl.net.parameters import BoundProgram

MOST_ENTRIES = 32
SPARE_VALUES = 2**25  # in all the programs that are kept beside the newest

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")


class Cache(dict[Key, Value]):
    def get_or_make(self, key: Key, make: Callable[[], Value]) -> Value:
        if (value := self.get(key)) is None:
            self[key] = value = make()
            for old in list(self)[:-MOST_ENTRIES]:
                self.pop(old, None)
        return value


class ProgramCache(Cache[Hashable, tuple[BoundProgram, int]]):
    """Compiled programs, each with about how many values it holds."""

    def make_room(self, values: int, others: int) -> None:
        """Drop old programs before one of that size is compiled, so that memory follows the largest input.

        A caller that takes turns between a few asks for room for so many `others` as large.
        """
        room = SPARE_VALUES + others * max(values, SPARE_VALUES)
        for key, (_, size) in reversed(self.copy().items()):
            if size > room:
                self.pop(key, None)
            else:
                room -= size
