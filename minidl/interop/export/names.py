"""Names that must differ."""

from collections import Counter
from collections.abc import Iterable


class Names:
    """Hands out each name once. One that is taken gets `_2`, `_3`, …."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._uses = Counter(set(taken))

    def new(self, wanted: str) -> str:
        name = wanted
        while name in self._uses:
            self._uses[wanted] += 1
            name = f"{wanted}_{self._uses[wanted]}"
        self._uses[name] = 1
        return name
