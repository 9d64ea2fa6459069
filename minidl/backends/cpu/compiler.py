"""Machine code for routines, from numba's LLVM or from a cache on disk."""

import functools
import hashlib
import os
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm
import platformdirs
from numba.core.compiler_lock import global_compiler_lock

from minidl.backends.cpu.processor import Processor
from minidl.backends.cpu.routines import Routine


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


def cache_folder() -> Path:
    return Path(os.environ.get("MINIDL_CACHE") or platformdirs.user_cache_dir("minidl")) / _generator_digest()


def _cached(routine: Routine, machine: llvm.TargetMachine) -> bytes:
    """Each routine has a file of its own, which appears whole or not at all and starts with its digest."""
    folder = cache_folder()
    path = folder / routine.name
    with suppress(OSError):
        stored = path.read_bytes()
        if stored[:32] == hashlib.sha256(stored[32:]).digest():
            return stored[32:]
    content = machine_code(routine.source(), machine)
    with suppress(OSError):  # without a cache, everything still works
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            file.write(hashlib.sha256(content).digest() + content)
        Path(file.name).replace(path)
    return content


@functools.cache
def _generator_digest() -> str:
    """Of everything that turns a routine into machine code."""
    here = Path(__file__).parent
    sources = [*sorted(here.glob("*.py")), *sorted((here.parents[1] / "graph").glob("*.py"))]
    return hashlib.sha256(b"".join([llvmlite.__version__.encode(), *map(Path.read_bytes, sources)])).hexdigest()[:16]
