"""A writer of functions in LLVM IR: whole numbers, branches and loops."""

import itertools
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce

from minidl.graph.index import ZERO, Index


class Function:
    """One function of 64-bit integers, as it is being written. Methods that give a string give a value's name."""

    def __init__(self) -> None:
        self.declared: set[str] = set()
        self._names = itertools.count()
        self._entry: list[str] = []
        self._lines: list[str] = []
        self._known: ChainMap[str, str] = ChainMap()

    def definition(self, name: str, arguments: tuple[str, ...], attributes: str = "") -> str:
        head = f"define void @{name}({', '.join(f'i64 %{each}' for each in arguments)}) nounwind {attributes} {{"
        return "\n".join([head, *self._entry, *self._lines, "ret void", "}"])

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def value(self, instruction: str, reuse: bool = True) -> str:
        """The instruction's result. An equal one that has already run on every path to here is used again."""
        if not reuse or instruction not in self._known:
            self._known[instruction] = f"%v{next(self._names)}"
            self.do(f"{self._known[instruction]} = {instruction}")
        return self._known[instruction]

    def call(self, returns: str, intrinsic: str, *arguments: tuple[str, object], reuse: bool = True) -> str:
        self.declared.add(f"declare {returns} @llvm.{intrinsic}({', '.join(kind for kind, _ in arguments)})")
        text = f"call {returns} @llvm.{intrinsic}({', '.join(f'{kind} {value}' for kind, value in arguments)})"
        if returns != "void":
            return self.value(text, reuse)
        self.do(text)
        return ""

    def slot(self, kind: str) -> str:
        """Room for a value that changes; LLVM keeps it in a register."""
        self._entry.append(f"{(name := f'%v{next(self._names)}')} = alloca {kind}")
        return name

    # Whole numbers

    def integer(self, index: Index | int) -> str:
        index = Index.of(index)
        addends = [name if factor == 1 else self.value(f"mul i64 {name}, {factor}") for name, factor in index.terms]
        if index.constant or not addends:
            addends.append(str(index.constant))
        total = addends[0]
        for addend in addends[1:]:
            total = self.value(f"add i64 {total}, {addend}")
        return total

    def divide(self, index: Index, by: int) -> tuple[Index, Index]:
        """Quotient and remainder. If they are not known before the kernel runs, `index` must not be negative."""
        if index.steps_by(by):
            quotient = Index(index.constant // by, tuple((name, factor // by) for name, factor in index.terms))
        else:
            quotient = Index.of(self.value(f"udiv i64 {self.integer(index)}, {by}"))
        return quotient, index - quotient * by

    def operate(self, operation: str, a: Index | int, b: Index | int) -> Index:
        return Index.of(self.value(f"{operation} i64 {self.integer(a)}, {self.integer(b)}"))

    def least(self, a: Index | int, b: Index | int) -> Index:
        return Index.of(self.call("i64", "smin.i64", ("i64", self.integer(a)), ("i64", self.integer(b))))

    def greatest(self, a: Index | int, b: Index | int) -> Index:
        return Index.of(self.call("i64", "smax.i64", ("i64", self.integer(a)), ("i64", self.integer(b))))

    def test(self, a: Index | int, relation: str, b: Index | int) -> str:
        return self.value(f"icmp {relation} i64 {self.integer(a)}, {self.integer(b)}")

    def all(self, tests: Sequence[str]) -> str | None:
        return reduce(lambda a, b: self.value(f"and i1 {a}, {b}"), tests) if tests else None

    def at(self, address: Index) -> str:
        return self.value(f"inttoptr i64 {self.integer(address)} to ptr")

    def load(self, address: Index) -> Index:
        return Index.of(self.value(f"load i64, ptr {self.at(address)}", reuse=False))

    def store(self, address: Index, value: Index | int) -> None:
        self.do(f"store i64 {self.integer(value)}, ptr {self.at(address)}")

    # Control

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Values from inside are not used again afterwards."""
        self._known = self._known.new_child()
        yield
        self._known = self._known.parents

    @contextmanager
    def when(self, condition: str | None) -> Iterator[None]:
        """None is always true."""
        if condition is None:
            yield
            return
        label = next(self._names)
        self.do(f"br i1 {condition}, label %then{label}, label %after{label}\nthen{label}:")
        with self.scope():
            yield
        self.do(f"br label %after{label}\nafter{label}:")

    @contextmanager
    def repeat(self) -> Iterator[Callable[[str], None]]:
        """A loop. Its body gets a function that ends it there unless a condition holds."""
        label = next(self._names)

        def only_while(condition: str) -> None:
            rest = next(self._names)
            self.do(f"br i1 {condition}, label %body{rest}, label %end{label}\nbody{rest}:")

        self.do(f"br label %loop{label}\nloop{label}:")
        with self.scope():
            yield only_while
        self.do(f"br label %loop{label}\nend{label}:")

    @contextmanager
    def loop(self, stop: Index | int, start: Index | int = 0, step: int = 1) -> Iterator[Index]:
        if (Index.of(stop), Index.of(start)) == (Index(1), ZERO):
            yield ZERO
            return
        counter = Counter(self, start)
        with self.repeat() as only_while:
            only_while(self.test(index := counter.get(), "slt", stop))
            yield index
            counter.set(index + step)


class Counter:
    """A whole number that changes as a loop runs."""

    def __init__(self, function: Function, start: Index | int) -> None:
        self._function = function
        self._slot = function.slot("i64")
        self.set(start)

    def get(self) -> Index:
        return Index.of(self._function.value(f"load i64, ptr {self._slot}", reuse=False))

    def set(self, value: Index | int) -> None:
        self._function.do(f"store i64 {self._function.integer(value)}, ptr {self._slot}")
