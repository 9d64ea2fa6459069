"""A run's folder: which files are its snapshots, the lock, and pruning."""

import errno
import os
import re
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from minidl import system
from minidl.atomic import PARTIAL, free_name, refuse_input
from minidl.errors import SnapshotError
from minidl.snapshots import file
from minidl.snapshots.file import Contents, UnusableError

_NO_LOCKS = (errno.ENOLCK, errno.ENOTSUP, errno.ENOSYS, 524)  # the last is Linux's ENOTSUPP, as from Lustre


def read_snapshot(path: Path) -> Contents:
    contents = file.read(path)
    if "solver" not in contents.header:
        raise UnusableError(
            f"{path} is a saved model, not a snapshot: it has no solver state. "
            "To train on from its weights, call net.load_weights(path)."
        )
    return contents


class Folder:
    """`reads` are files of data, which it must leave alone even if they have the name of one of its own."""

    def __init__(self, path: Path, reads: Collection[Path] = ()) -> None:
        self.path, self.reads = path, reads
        self.best = path / "best.h5"
        self._written: set[Path] = set()

    def snapshots(self) -> list[tuple[int, Path]]:
        """Each file that is named as a snapshot, after its iteration; the newest comes first."""
        try:
            entries = list(self.path.iterdir()) if self.path.exists() else []
        except OSError as error:
            raise SnapshotError(f"cannot use {self.path} as a folder of snapshots: {error.strerror}.") from error
        named = ((re.fullmatch(r"iter_([0-9]+)\.h5", path.name), path) for path in entries)
        return sorted(((int(match[1]), path) for match, path in named if match and path.is_file()), reverse=True)

    def newest(self, say: Callable[[str], None]) -> tuple[Path, Contents] | None:
        """The newest snapshot that is whole, or None if there is no snapshot at all."""
        damage: list[str] = []
        for _, path in self.snapshots():
            try:
                contents = read_snapshot(path)
            except UnusableError as error:
                damage.append(str(error))
            except SnapshotError:
                if path.exists():
                    raise
                return self.newest(say)  # the run that holds the folder has just pruned it
            else:
                for message in damage:
                    say(f"{message} That file is kept, and {path.name} is used instead.")
                return path, contents
        if damage:
            way_out = f"No snapshot in {self.path} is whole. To start afresh, choose another folder."
            raise UnusableError("\n".join([*damage[:10], way_out]))
        return None

    def model(self, say: Callable[[str], None]) -> tuple[Path, Contents]:
        """The file that speaks for the run: best.h5, unless training went on without KeepBest."""
        try:
            newest = self.newest(say)
        except UnusableError as error:
            if not self.best.exists():
                raise
            say(f"{error} {self.best.name} is used instead.")
            newest = None
        if newest is not None:
            with file.understood(newest[0]):
                solver = newest[1].header["solver"]
                if solver["best_until"] < solver["iteration"] or not self.best.exists():
                    return newest
        if not self.best.exists():
            raise SnapshotError(
                f"{self.path} holds no best.h5 and no snapshot iter_<n>.h5. Give a run's folder, or a file."
            )
        return self.best, file.read(self.best)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Be the only writer. The system holds the lock, so it ends with the process, however that ends."""
        import filelock  # slow to import

        lock = filelock.FileLock(self.path / ".lock", timeout=0)
        with self._changing():
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except filelock.Timeout:
                raise SnapshotError(
                    f"{self.path} is in use: another run is training there and holds its lock. "
                    "Wait for that run or stop it, or choose another snapshots folder."
                ) from None
            except OSError as error:
                if error.errno not in _NO_LOCKS:
                    raise
                if os.environ.get("HDF5_USE_FILE_LOCKING", "").upper() not in ("FALSE", "0"):
                    raise SnapshotError(
                        f"cannot lock {self.path}: its file system has no locks. Choose a folder on another; or set "
                        "HDF5_USE_FILE_LOCKING=FALSE to go on without, and make sure that only one run uses the folder."
                    ) from error
        try:
            with self._changing():
                for name in ("iter_*.h5", self.best.name):
                    for left_by_a_kill in self.path.glob(f".{name}.*{PARTIAL}"):
                        left_by_a_kill.unlink()
                with tempfile.TemporaryFile(dir=self.path) as trial:
                    trial.write(bytes(4096))
            yield
        finally:
            lock.release()

    def write(self, iteration: int, contents: Contents) -> Path:
        path = self.path / f"iter_{iteration:06d}.h5"
        if path.exists() and not self._is_whole(path):
            refuse_input(path, self.reads, SnapshotError)
            aside = path.with_name(f"{path.name}.damaged")
            with self._changing():
                path.rename(free_name(aside, "{name}{number}") if aside.exists() else aside)
        file.write(path, contents)
        self._written.add(path)
        return path

    def prune(self, keep: int, spare: Collection[Path] = ()) -> None:
        """Remove whole snapshots that are neither among the newest `keep` whole ones nor in `spare`."""
        snapshots = self.snapshots()
        if len(snapshots) > keep:
            for path in [path for _, path in snapshots if self._is_whole(path)][keep:]:
                if path not in spare:
                    with self._changing(), system.unless_in_use():  # which leaves it for the next time
                        path.unlink(missing_ok=True)
                        self._written.discard(path)

    @contextmanager
    def _changing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SnapshotError(
                f"cannot write in {self.path}: {error.strerror or error}. "
                "Make room, or choose a snapshots folder that can be written."
            ) from error

    def _is_whole(self, path: Path) -> bool:
        """A file that this run did not write is read, since its name proves nothing."""
        with suppress(SnapshotError):
            return path in self._written or bool(read_snapshot(path))
        return False
