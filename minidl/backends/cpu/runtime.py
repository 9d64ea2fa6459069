"""The loop that runs a plan's tasks, as LLVM IR. It never needs the GIL.

Every thread goes through the same jobs in order, and waits for those that a job depends on, never for a particular
thread. So one that comes late, or not at all, holds no one up. A job's tasks are cut into home ranges. A thread starts
with its own, whose rows or weights are likely in its cache, and then helps with the others.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from minidl.backends.cpu import tables
from minidl.backends.cpu.ir import Counter, Function
from minidl.backends.cpu.processor import Processor
from minidl.graph.index import ZERO, Index

# A waiting thread spins, then yields its core. A worker then sleeps briefly, or between launches until it is woken.
_SPINS, _YIELDS_BETWEEN_LAUNCHES, _YIELDS_IN_A_LAUNCH = 300, 1000, 20_000
_DATA_OF_AN_ARRAY = object.__basicsize__  # NumPy's ABI puts the pointer right after Python's header
_TEAM, _PLAN, _THREAD = Index.of("%team"), Index.of("%plan"), Index.of("%thread")


class Runtime:
    """Has the functions `launch(team, plan, arguments)`, `serve(team, thread)`, `wake(team, thread)`, `ticks(to)`."""

    name = "kernel_runtime"
    functions = ("launch", "serve", "wake", "ticks")

    def __init__(self, processor: Processor) -> None:
        self._x86 = processor.triple.startswith("x86_64")

    def source(self) -> str:
        declared, definitions = set[str](), []
        for name, write, arguments in [
            ("launch", _launch, ("team", "plan", "arguments")),
            ("serve", _serve, ("team", "thread")),
            ("wake", _wake, ("team", "thread")),
            ("work", _work, ("team", "plan", "thread")),
            ("ticks", lambda code: code.store(Index.of("%to"), code.ticks()), ("to",)),
        ]:
            write(code := _Threaded(self._x86))
            declared |= code.declared
            definitions.append(code.definition(f"minidl_{name}", arguments))
        return "\n".join([*sorted(declared), *definitions])


class _Threaded(Function):
    """What threads need of the processor."""

    def __init__(self, x86: bool) -> None:
        super().__init__()
        self._x86 = x86

    def read(self, address: Index) -> Index:
        return Index.of(self.value(f"load atomic i64, ptr {self.at(address)} seq_cst, align 8", reuse=False))

    def update(self, operation: str, address: Index, value: Index | int) -> None:
        self.value(f"atomicrmw {operation} ptr {self.at(address)}, i64 {self.integer(value)} seq_cst", reuse=False)

    def exchanged(self, address: Index, old: Index | int, new: Index | int) -> str:
        """Whether the address held `old`, and so now holds `new`."""
        values = f"i64 {self.integer(old)}, i64 {self.integer(new)}"
        outcome = self.value(f"cmpxchg ptr {self.at(address)}, {values} seq_cst seq_cst", reuse=False)
        return self.value(f"extractvalue {{i64, i1}} {outcome}, 1")

    def run(self, function: Index | str, *arguments: Index | int) -> None:
        """Calls one of these functions, or the one at an address. C's `int` is the low half of the same register."""
        target = f"@minidl_{function}" if isinstance(function, str) else self.at(function)
        self.do(f"call void {target}({', '.join(f'i64 {self.integer(each)}' for each in arguments)})")

    def ticks(self) -> Index:
        return Index.of(self.call("i64", "readcyclecounter", reuse=False))

    def pause(self, waits: Index, team: "_Record") -> None:
        with self.when(self.test(waits, "slt", _SPINS)):
            self.call("void", "x86.sse2.pause") if self._x86 else self.call("void", "aarch64.hint", ("i32", 1))
        with self.when(self.test(waits, "sge", _SPINS)):
            self.run(team["yield"])

    @contextmanager
    def flushing_denormals(self) -> Iterator[None]:
        """They can slow a long run many times over. Also rounds to nearest, and traps nothing."""
        if not self._x86:
            usual = self.call("i64", "aarch64.get.fpcr", reuse=False)
            self.call("void", "aarch64.set.fpcr", ("i64", 1 << 24))
            yield
            self.call("void", "aarch64.set.fpcr", ("i64", usual))
            return
        usual, ours = self.slot("i32"), self.slot("i32")
        self.do(f"store i32 {0x9FC0}, ptr {ours}")
        self.call("void", "x86.sse.stmxcsr", ("ptr", usual))
        self.call("void", "x86.sse.ldmxcsr", ("ptr", ours))
        yield
        self.call("void", "x86.sse.ldmxcsr", ("ptr", usual))


class _Record:
    def __init__(self, code: _Threaded, kind: np.dtype, address: Index) -> None:
        self._code, self._names, self.address = code, kind.names or (), address

    def at(self, field: str) -> Index:
        return self.address + 8 * self._names.index(field)

    def __getitem__(self, field: str) -> Index:
        return self._code.load(self.at(field))

    @contextmanager
    def each(self, name: str, kind: np.dtype) -> Iterator["_Record"]:
        with self._code.loop(self[f"end_{name}"], self[f"first_{name}"], kind.itemsize) as address:
            yield _Record(self._code, kind, address)


def _launch(code: _Threaded) -> None:
    team, plan = _Record(code, tables.TEAM, _TEAM), _Record(code, tables.PLAN, _PLAN)
    arguments = _Record(code, tables.LAUNCH, Index.of("%arguments"))
    code.update("xchg", plan.at("team"), _TEAM)
    code.store(plan.at("launch"), arguments.address)
    code.store(plan.at("start"), plan["end"])
    code.update("add", plan.at("end"), arguments["steps"])
    with code.when(code.test(plan["threads"], "sgt", 1)):
        code.update("xchg", team.at("plan"), _PLAN)
        code.update("add", team.at("launches"), 1)
    code.run("work", _TEAM, _PLAN, 0)
    code.update("xchg", team.at("plan"), 0)


def _worker(code: _Threaded, team: _Record) -> _Record:
    return _Record(code, tables.WORKER, team["workers"] + _THREAD * tables.WORKER.itemsize)


def _wake(code: _Threaded) -> None:
    worker = _worker(code, team := _Record(code, tables.TEAM, _TEAM))
    with (
        code.when(code.test(code.read(worker.at("asleep")), "ne", 0)),
        code.when(code.exchanged(worker.at("asleep"), 1, 0)),
    ):
        code.run(team["release"], worker["lock"])


def _serve(code: _Threaded) -> None:
    """A worker joins each launch until the team ends."""
    worker = _worker(code, team := _Record(code, tables.TEAM, _TEAM))
    seen, waits = Counter(code, 0), Counter(code, 0)
    with code.repeat() as only_while:
        launches = code.read(team.at("launches"))
        only_while(code.test(code.read(team.at("ending")), "eq", 0))
        with code.when(code.test(launches, "ne", seen.get())):
            seen.set(launches)
            code.update("add", team["readers"], 1)
            plan = _Record(code, tables.PLAN, code.read(team.at("plan")))
            with code.when(code.test(plan.address, "ne", 0)), code.when(code.test(_THREAD, "slt", plan["threads"])):
                code.run("work", _TEAM, plan.address, _THREAD)
                waits.set(0)
            code.update("add", team["readers"], -1)
        code.pause(waits.get(), team)
        waits.set(waits.get() + 1)
        with code.when(code.test(waits.get(), "sgt", _SPINS + _YIELDS_BETWEEN_LAUNCHES)):
            code.update("xchg", worker.at("asleep"), 1)
            with code.when(code.test(code.read(team.at("launches")), "ne", launches)):  # that launch saw it awake
                code.run("wake", _TEAM, _THREAD)
            code.run(team["acquire"], worker["lock"], 1)
            waits.set(0)


def _work(code: _Threaded) -> None:
    """Returns when all tasks are done. A late worker finds every task claimed, and so reads nothing of the launch."""
    team, plan = _Record(code, tables.TEAM, _TEAM), _Record(code, tables.PLAN, _PLAN)
    # Workers wake each other, as a binary tree.
    with code.loop(code.least(_THREAD * 2 + 3, plan["threads"]), _THREAD * 2 + 1) as child:
        code.run("wake", _TEAM, child)
    # Another thread's team may have launched the plan since, and has a worker of this number. So `team` is read last.
    end, start, owner = (code.read(plan.at(field)) for field in ("end", "start", "team"))
    with code.when(code.test(owner, "eq", _TEAM)), code.flushing_denormals(), code.loop(end, start) as step:  # noqa: SIM117
        with plan.each("job", tables.JOB) as job:
            with job.each("wait", tables.WAIT) as wait:
                _wait_until(code, team, wait["counter"], code.operate("mul", step + 1, wait["task_count"]))
            homes, done = job["homes"], job["counters"]
            all_done, turn = code.operate("mul", step + 1, job["task_count"]), Counter(code, 0)
            with code.repeat() as only_while:
                only_while(code.test(turn.get(), "slt", homes))
                _drain(code, plan, job, step, code.operate("urem", _THREAD + turn.get(), homes))
                only_while(code.test(code.read(done), "slt", all_done))
                turn.set(turn.get() + 1)


def _wait_until(code: _Threaded, team: _Record, counter: Index, count: Index) -> None:
    waits = Counter(code, 0)
    with code.repeat() as only_while:
        only_while(code.test(code.read(counter), "slt", count))
        code.pause(waits.get(), team)
        with code.when(code.test(waits.get(), "sgt", _YIELDS_IN_A_LAUNCH)), code.when(code.test(_THREAD, "ne", 0)):
            code.run(team["sleep"], team["sleep_time"])
        waits.set(waits.get() + 1)


def _drain(code: _Threaded, plan: _Record, job: _Record, step: Index, home: Index) -> None:
    """Runs the tasks of one home range that no other thread has claimed. Claims count on over all steps."""
    first, end = (
        code.operate("udiv", code.operate("mul", job["task_count"], at), job["homes"]) for at in (home, home + 1)
    )
    before, claims = code.operate("mul", step, end - first), job["counters"] + (home + 1) * tables.LINE
    finished = Counter(code, 0)
    with code.repeat() as only_while:
        ticket = code.read(claims)
        only_while(code.test(ticket - before, "slt", end - first))
        with code.when(code.exchanged(claims, ticket, ticket + 1)):
            task = _Record(code, tables.TASK, job["tasks"] + (first + ticket - before) * tables.TASK.itemsize)
            with _timed(code, plan, task):
                _run_task(code, plan, job, task, step - plan["start"])
            finished.set(finished.get() + 1)
    with code.when(code.test(finished.get(), "ne", 0)):
        code.update("add", job["counters"], finished.get())


def _run_task(code: _Threaded, plan: _Record, job: _Record, task: _Record, step: Index) -> None:
    launch = _Record(code, tables.LAUNCH, plan["launch"])
    pointers = plan["pointers"] + code.operate("mul", _THREAD, plan["pointers_step"])
    end, next_row = code.least(task["end_row"], launch["rows"]), Counter(code, task["first_row"])
    with code.repeat() as only_while:
        row = next_row.get()
        only_while(code.test(row, "slt", code.greatest(end, 1)))  # a batch may be empty, and the update still runs
        with job.each("call", tables.CALL) as call:
            slot = Counter(code, pointers)
            with call.each("buffer", tables.BUFFER) as buffer:
                code.store(slot.get(), _address(code, plan, launch, buffer, step, row))
                slot.set(slot.get() + 8)
            rows, parts = code.least(job["chunk"], end - row), (task["first_part"], task["end_part"])
            with _timed(code, plan, call):
                code.run(call["address"], pointers, row, rows, *parts, launch["first_row"], launch["iteration"] + step)
        next_row.set(row + job["chunk"])


def _address(code: _Threaded, plan: _Record, launch: _Record, buffer: _Record, step: Index, row: Index) -> Index:
    base = Counter(code, plan["memory"] + code.operate("mul", _THREAD, buffer["thread"]))
    with code.when(code.test(number := buffer["array"], "ne", 0)):
        array = code.load(launch.address + tables.LAUNCH.itemsize + (number - 1) * 8)
        stride = buffer["step"] + code.operate("mul", launch["rows"], buffer["step_row"])
        base.set(code.load(array + _DATA_OF_AN_ARRAY) + code.operate("mul", step, stride))
    return base.get() + buffer["start"] + code.operate("mul", row, buffer["row"])


@contextmanager
def _timed(code: _Threaded, plan: _Record, record: _Record) -> Iterator[None]:
    began = Counter(code, ZERO)
    with code.when(timed := code.test(plan["timed"], "ne", 0)):
        began.set(code.ticks())
    yield
    with code.when(timed):
        code.update("add", record.at("ticks"), code.ticks() - began.get())
