"""The faults that checks have found, each of them once, and what the checks have left out."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import PurePath
from typing import TypeAlias

from ...compiler.faults import KernelError, OutOfBounds

Waiver: TypeAlias = str | tuple[str | os.PathLike[str], int]
Spot: TypeAlias = tuple[str, str]  # an array's name, and a line as `compile_errors.place` gives it

_COMMENT = re.compile(r"#\s*phi:\s*allow-race\b")
_FILE_AND_LINE = re.compile(r'\s*File "(.+)", line (\d+),')


def current_test() -> str:
    """Return the name of the test that pytest is running, if there is one."""
    return os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" (")[0]


def _parsed(op: str, waiver: Waiver) -> tuple[tuple[str, ...], int]:
    parts = waiver.rpartition(":")[::2] if isinstance(waiver, str) else waiver
    if isinstance(parts, tuple) and len(parts) == 2 and isinstance(parts[0], str | os.PathLike):
        path = PurePath(parts[0]).parts
        if path and str(parts[1]).isdecimal():
            return path, int(parts[1])
    raise ValueError(f'{op}: allow needs a file and a line, as in "kernels.py:12", got {waiver!r}')


class Findings(list[KernelError]):
    """A `KernelError` for each distinct fault. As a string, it is the whole report."""

    def __init__(self, op: str, allow: Waiver | Iterable[Waiver] = (), names_tests: bool = False):
        is_one = isinstance(allow, str) or (
            isinstance(allow, tuple) and len(allow) == 2 and isinstance(allow[1], int)
        )
        self._allowed = [_parsed(op, each) for each in ([allow] if is_one else allow)]  # type: ignore[arg-type]
        self._names_tests = names_tests
        self._by_key: dict[str, KernelError] = {}
        self._settled: set[frozenset[Spot]] = set()  # the races that were reported or waived
        self._racing: set[Spot] = set()
        self._counts: Counter[str] = Counter()  # of launches, by how far they were checked
        self._omissions: Counter[str] = Counter()

    def add(self, error: KernelError, *key: object) -> None:
        """Keep a fault, unless one with this key came before. By default its lines are the key."""
        if any(error is each for each in self):
            return
        headline, *lines = str(error).splitlines()
        key = key or (
            re.sub(r"\b\d+\b|\W", "", headline),
            *sorted({x for x in lines if x[:1] == " "}),
        )
        if repr(key) not in self._by_key:
            if self._names_tests and (test := current_test()):
                error.args = (f"{error}\nreached by {test}",)
            self._by_key[repr(key)] = error
            self.append(error)

    def is_settled(self, first: Spot, second: Spot) -> bool:
        return frozenset((first, second)) in self._settled

    def add_race(self, error: KernelError, first: Spot, second: Spot) -> None:
        self._settled.add(frozenset((first, second)))
        if self._is_waived(first[1]) or self._is_waived(second[1]):
            lines = sorted({place.splitlines()[0].strip() for _, place in (first, second)})
            self.note(f"a race is waived: {' and '.join(lines)}")
        else:
            self._racing |= {first, second}
            self.add(error, "race", *sorted({first, second}))

    def has_race_at(self, spot: Spot) -> bool:
        return spot in self._racing

    def _is_waived(self, place: str) -> bool:
        if _COMMENT.search(place):
            return True
        found = _FILE_AND_LINE.match(place)
        return bool(found) and any(
            line == int(found[2]) and PurePath(os.path.abspath(found[1])).parts[-len(x) :] == x  # type: ignore[index]
            for x, line in self._allowed
        )

    # ---- What was not checked ----

    def count_launch(self, extent: str) -> None:
        """Count a launch that was checked "in full", "in part" or "not at all"."""
        self._counts[extent] += 1

    def skip(self, what: str) -> None:
        self._omissions[what] += 1

    def note(self, what: str) -> None:
        """Do as `skip` does, for something that is not counted."""
        self._omissions[what] += 0

    @property
    def skipped(self) -> list[str]:
        """A sentence for each thing that the checks left out."""
        return [f"{x} ({n} times)" if n > 1 else x for x, n in self._omissions.items()]

    # ---- The report ----

    def exported(self) -> list[dict[str, str] | dict[str, int]]:
        """Return the findings as plain data, for `merge` in another process."""
        texts = {key: str(error) for key, error in self._by_key.items()}
        return [texts, dict(self._counts), dict(self._omissions)]

    def merge(self, texts: dict[str, str], counts: dict[str, int], skips: dict[str, int]) -> None:
        for key in sorted(texts.keys() - self._by_key.keys()):
            self._by_key[key] = KernelError(texts[key])
            self.append(self._by_key[key])
        self._counts.update(counts)
        self._omissions.update(skips)

    def raise_all(self) -> None:
        """Raise one error that tells of every fault, if there is any."""
        if len(self) == 1:
            raise self[0]
        if self:
            kind = OutOfBounds if any(isinstance(x, OutOfBounds) for x in self) else type(self[0])
            raise kind("\n\n".join(map(str, self)))

    def __str__(self) -> str:
        full, part = self._counts["in full"], self._counts["in part"]
        total = (
            f"{len(self)} finding{'s' * (len(self) != 1)}. Of {self._counts.total()} launches, "
            f"{full} were checked in full and {part} in part."
        )
        faults = [f"{k}. {error}\n" for k, error in enumerate(self, 1)]
        return "\n".join([*faults, *(f"Skipped: {each}" for each in self.skipped), total])
