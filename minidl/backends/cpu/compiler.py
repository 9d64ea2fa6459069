"""Machine code for routines, from numba's LLVM or from a cache on disk."""

from collections.abc import Iterable
from contextlib import ExitStack

import llvmlite.binding as llvm
from numba.core.compiler_lock import global_compiler_lock

from minidl import system
from minidl.backends.cpu import cache
from minidl.backends.cpu.processor import Processor
from minidl.backends.cpu.routines import Routine

# Other threads hold these outside `Backend.compile` too: for their own use of numba, or to free a `Library`.
with system.compile_lock:
    system.fork_locks += global_compiler_lock, llvm.ffi.lib._lock


class Library:
    """Routines in memory. Their addresses hold for as long as this object lives."""

    def __init__(self, routines: Iterable[Routine], processor: Processor) -> None:
        by_name = {routine.name: routine for routine in routines}
        with global_compiler_lock:
            machine = target_machine(processor)
            objects = [_cached(routine, machine) for routine in by_name.values()]
            self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
            for content in objects:
                self._engine.add_object_file(llvm.ObjectFileRef.from_data(content))
            self._engine.finalize_object()
            self.addresses = {name: self._engine.get_function_address(name) for name in by_name}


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


def _cached(routine: Routine, machine: llvm.TargetMachine) -> bytes:
    path = cache.folder() / routine.name
    if (content := cache.read(path)) is None:
        cache.write(path, content := machine_code(routine.source(), machine))
    return content
