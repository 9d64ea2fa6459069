"""Machine code for routines, from LLVM or from a cache on disk."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Protocol

import llvmlite.binding as llvm

from minidl import system
from minidl.backends.cpu import cache
from minidl.backends.cpu.processor import Processor

# Other threads hold this outside `Backend.compile` too: for their own use of LLVM, or to free a `Library`.
with system.compile_lock:
    system.fork_locks.append(llvm.ffi.lib._lock)


class Source(Protocol):
    name: str

    def source(self) -> str:
        """In LLVM IR. It is asked for only if the cache has nothing under `name`."""


class Library:
    """Machine code in memory. Its addresses hold for as long as this object lives."""

    def __init__(self, sources: Iterable[Source], processor: Processor) -> None:
        machine = target_machine(processor)
        objects = [_cached(source, machine) for source in {each.name: each for each in sources}.values()]
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        for content in objects:
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(content))
        self._engine.finalize_object()

    def address(self, function: str) -> int:
        return self._engine.get_function_address(function)

    def keep_for_good(self) -> None:
        self._engine.detach()


def target_machine(processor: Processor) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(processor.triple)
    return target.create_target_machine(processor.name, processor.features, opt=2, jit=True)


def machine_code(source: str, machine: llvm.TargetMachine) -> bytes:
    # LLVM's objects are closed here and in order: the garbage collector might free a context before its module.
    with ExitStack() as owned:
        context = owned.enter_context(llvm.create_context())
        module = owned.enter_context(llvm.parse_assembly(source, context))
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        options = owned.enter_context(llvm.create_pipeline_tuning_options())
        builder = owned.enter_context(llvm.create_pass_builder(machine, options))
        # The source is already vectors and tiles, so a few passes are enough, and quick.
        passes = owned.enter_context(llvm.create_new_module_pass_manager())
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.add_loop_rotate_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, builder)
        return machine.emit_object(module)


def _cached(routine: Source, machine: llvm.TargetMachine) -> bytes:
    path = cache.folder() / routine.name
    if (content := cache.read(path)) is None:
        cache.write(path, content := machine_code(routine.source(), machine))
    return content
