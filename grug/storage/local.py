"""A store on a local or shared filesystem. It imports only the standard library."""

import errno
import fcntl
import os
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

from grug.errors import StorageError
from grug.storage.base import DIRECT_BYTES, PAGE_BYTES, Pieces, Source, Store, T

_TEMPORARY = ".grug-tmp-"
_ABSENT = (FileNotFoundError, NotADirectoryError)
_UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP}
_FIXES = {
    errno.ENOSPC: "Free some space, or put run.dir on a larger disk.",
    errno.EDQUOT: "Free some space, or raise the quota.",
    errno.EFBIG: "Raise the limit on file size (ulimit -f).",
    errno.EACCES: "Fix the permissions, or choose another run.dir.",
    errno.EPERM: "Fix the permissions, or choose another run.dir.",
    errno.EROFS: "Mount it writable, or choose another run.dir.",
    errno.ENOTDIR: "A file stands where a folder is needed: move it, or choose another run.dir.",
    errno.EISDIR: "A folder stands where a file is needed: move it, or choose another run.dir.",
    errno.ENAMETOOLONG: "Choose a shorter run.dir.",
}


class LocalStore(Store):
    """Files under a folder. `write` and `create` fill a temporary file, and then rename or link it into place."""

    def __init__(self, root: str) -> None:
        self.url = root

    def read(self, key: str) -> bytes | None:
        with self._operation("read", key) as path, suppress(*_ABSENT), open(path, "rb") as file:
            return file.read()
        return None

    def write(self, key: str, data: bytes) -> None:
        with self._operation("write", key) as path:
            with _temporary_file(path, data) as temporary:
                os.replace(temporary, path)
            _sync_folder(os.path.dirname(path))

    def create(self, key: str, data: bytes) -> bool:
        with self._operation("create", key) as path:
            with _temporary_file(path, data) as temporary:
                created = _link_exclusively(temporary, path)
            _sync_folder(os.path.dirname(path))
            return created

    def exists(self, key: str) -> bool:
        with self._operation("look for", key) as path, suppress(*_ABSENT):
            os.stat(path)
            return True
        return False

    def delete(self, key: str) -> None:
        with self._operation("delete", key) as path:
            # Another process may be deleting the same tree, so one vanished entry does not end the job.
            while self._mode(path) is not None:
                with suppress(FileNotFoundError):
                    (shutil.rmtree if stat.S_ISDIR(self._mode(path) or 0) else os.unlink)(path)
                    _sync_folder(os.path.dirname(path))

    def upload(self, key: str, size: int, pieces: Pieces) -> None:
        with self._operation("write", key) as path:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            _write_file(path, pieces())

    def settle(self, keys: Iterable[str]) -> None:
        folders = {"/".join(parts[:n]) for parts in (key.split("/") for key in keys) for n in range(len(parts))}
        for folder in sorted(folders, reverse=True):
            with self._operation("flush", folder) as path:
                _sync_folder(path)

    def download(self, key: str, consume: Callable[[Source, int], T]) -> T | None:
        with self._operation("read", key) as path, suppress(*_ABSENT), open(path, "rb", buffering=0) as file:
            return consume(file, os.fstat(file.fileno()).st_size)
        return None

    def uncache(self, key: str) -> None:
        if hasattr(os, "posix_fadvise"):
            with suppress(OSError), open(self.path(key), "rb", buffering=0) as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def list(self, prefix: str) -> list[str]:
        with self._operation("list", prefix) as path, suppress(*_ABSENT):
            return sorted(name for name in os.listdir(path) if not name.startswith(_TEMPORARY))
        return []

    @staticmethod
    def _mode(path: str) -> int | None:
        with suppress(*_ABSENT):
            return os.lstat(path).st_mode
        return None

    @contextmanager
    def _operation(self, verb: str, key: str) -> Iterator[str]:
        """Yields the key's path, and turns an OSError into a StorageError that says what to do."""
        path = self.path(key)
        try:
            yield path
        except OSError as error:
            fix = _FIXES.get(error.errno or 0, "Check the disk and its mount.")
            raise StorageError(f"Cannot {verb} {path}: {error.strerror or error}. {fix}") from None


@contextmanager
def _temporary_file(path: str, data: bytes) -> Iterator[str]:
    folder = os.path.dirname(path)
    _make_folder(folder)
    temporary = os.path.join(folder, _TEMPORARY + os.urandom(8).hex())
    try:
        _write_file(temporary, [memoryview(data)])
        yield temporary
    finally:
        with suppress(OSError):
            os.unlink(temporary)


def _link_exclusively(temporary: str, path: str) -> bool:
    """Give a finished file its name, unless that name exists. Returns whether it did."""
    try:
        os.link(temporary, path)
        return True
    except FileExistsError:
        # NFS repeats a request whose reply was lost. The repeat then fails because our own link exists.
        return os.stat(temporary).st_nlink == 2
    except OSError as error:
        if error.errno not in {errno.EPERM, *_UNSUPPORTED}:
            raise
    # Without hard links, a lock makes the check and the rename atomic. The kernel releases it if its holder dies.
    with open(os.path.join(os.path.dirname(path), _TEMPORARY + "lock"), "ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with suppress(FileNotFoundError):
            os.lstat(path)
            return False
        os.rename(temporary, path)
        return True


def _write_file(path: str, pieces: Iterable[memoryview]) -> None:
    with open(path, "wb", buffering=0) as file:
        for piece in pieces:
            written = _write_direct(file.fileno(), piece)
            while written < len(piece):
                written += os.write(file.fileno(), piece[written:])
        os.fsync(file.fileno())


def _write_direct(descriptor: int, piece: memoryview) -> int:
    """Write the whole pages of a large piece straight to the disk, where that works. Returns how many bytes.

    The page cache costs a second copy of a checkpoint, in CPU time and in the container's memory.
    """
    if len(piece) < DIRECT_BYTES or not hasattr(os, "O_DIRECT"):
        return 0
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | os.O_DIRECT)
        return os.write(descriptor, piece[: len(piece) - len(piece) % PAGE_BYTES])
    except OSError as error:
        # The filesystem has no direct writes, the piece is not aligned, or a driver owns its memory.
        if error.errno not in {errno.EFAULT, *_UNSUPPORTED}:
            raise
        return 0
    finally:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)


def _make_folder(folder: str) -> None:
    if os.path.isdir(folder):
        return
    parent = os.path.dirname(folder)
    _make_folder(parent)
    with suppress(FileExistsError):
        os.mkdir(folder)
    _sync_folder(parent)


def _sync_folder(folder: str) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network filesystems have no fsync for folders, because their entries are synchronous.
        if error.errno not in _UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)
