"""The storage backend for a local or mounted file system."""

import fcntl
import os
import shutil
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import tenacity

from pipelines.storage.base import FileEntry, SizeValidator, StoragePath

# Both names start with a dot, because Parquet readers skip such files.
TEMPORARY_FILE_PREFIX = ".egparse-"
LOCK_FILENAME = ".lock"
LOCK_TIMEOUT_SECONDS = 20
LOCK_POLL_INTERVAL_SECONDS = 0.005
MIN_MTIME_INCREMENT_NS = 1000


class LocalPath(StoragePath):
    """A path on a POSIX file system. The version of a file is "SIZE-MTIME_NS".

    A write creates a temporary file in the same directory and renames it, which is atomic. A
    conditional write also holds the directory's lock file from the version check to the rename.
    """

    def read_with_version(self, validate_size: SizeValidator | None = None) -> tuple[bytes, str]:
        def read_file() -> tuple[bytes, str]:
            with open(self.url, "rb", opener=_open_nonblocking) as file:
                file_stat = os.fstat(file.fileno())
                if validate_size is not None:
                    validate_size(file_stat.st_size)
                data = file.read(file_stat.st_size) or b""  # a non-blocking read can return None
                return data, _format_version(file_stat)

        return self.call_with_retries("read", read_file)

    def get_version(self) -> str:
        file_stat = self.call_with_retries("read", lambda: os.stat(self.url))
        return _format_version(file_stat)

    def write(self, data: bytes) -> None:
        def write_file() -> None:
            with self._create_temporary_file(data) as temporary_file:
                temporary_file.replace(self.url)

        self.call_with_retries("write", write_file)

    def upload(self, local_file: Path) -> None:
        def copy_file() -> None:
            with self._create_temporary_file(b"") as temporary_file:
                shutil.copyfile(local_file, temporary_file)
                temporary_file.replace(self.url)

        self.call_with_retries("write", copy_file)

    def write_if_match(self, data: bytes, expected_version: str | None) -> str:
        def compare_and_replace() -> str:
            with (
                self._create_temporary_file(data) as temporary_file,
                open(temporary_file.with_name(LOCK_FILENAME), "a") as lock_file,
            ):
                if expected_version is not None:
                    _advance_mtime(temporary_file, expected_version)
                new_version = _format_version(temporary_file.stat())
                _acquire_lock(lock_file.fileno())  # released when lock_file is closed
                stored_version = self.get_version() if self.exists() else None
                if stored_version != expected_version:
                    raise self._create_conflict_error()
                temporary_file.replace(self.url)
                return new_version

        return self.call_with_retries("write", compare_and_replace)

    def delete(self) -> None:
        self.call_with_retries("delete", lambda: Path(self.url).unlink(missing_ok=True))

    def delete_recursive(self) -> None:
        shutil.rmtree(self.url, ignore_errors=True)

    def get_canonical_url(self) -> str:
        return os.path.realpath(self.url)

    def walk(self, *, recursive: bool = True) -> Iterator[FileEntry]:
        return self._walk(prefix="", ancestors=frozenset(), recursive=recursive)

    def _walk(self, *, prefix: str, ancestors: frozenset[str], recursive: bool) -> Iterator[FileEntry]:
        """Yield the entries with `prefix` prepended. `ancestors` has the real paths of the parents."""
        real_path = self.get_canonical_url()
        if real_path in ancestors:  # a symbolic link cycle
            return
        files, subdirectory_names = self.call_with_retries("list", self._scan_directory)
        for name, version in files:
            yield FileEntry(prefix + name, version)
        if recursive:
            for name in subdirectory_names:
                yield from (self / name)._walk(
                    prefix=f"{prefix}{name}/", ancestors=ancestors | {real_path}, recursive=True
                )

    def _scan_directory(self) -> tuple[list[FileEntry], list[str]]:
        """Return the directory's files and the names of its subdirectories, following symbolic links."""
        files = []
        subdirectory_names = []
        with os.scandir(self.url) as entries:
            for entry in entries:
                try:
                    file_stat = entry.stat()
                except FileNotFoundError:
                    # A dangling symbolic link is listed. A file deleted during the scan is not.
                    if entry.is_symlink():
                        files.append(FileEntry(entry.name, None))
                    continue
                if stat.S_ISDIR(file_stat.st_mode):
                    subdirectory_names.append(entry.name)
                else:
                    files.append(FileEntry(entry.name, _format_version(file_stat)))
        return files, subdirectory_names

    @contextmanager
    def _create_temporary_file(self, data: bytes) -> Iterator[Path]:
        """Write `data` to a new file in this path's directory, and delete it on exit unless renamed."""
        temporary_file = Path(self.url).with_name(f"{TEMPORARY_FILE_PREFIX}{uuid.uuid4().hex}.tmp")
        temporary_file.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(temporary_file, "xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            yield temporary_file
        finally:
            temporary_file.unlink(missing_ok=True)


def _format_version(file_stat: os.stat_result) -> str:
    return f"{file_stat.st_size}-{file_stat.st_mtime_ns}"


def _open_nonblocking(path: str, flags: int) -> int:
    """Open with O_NONBLOCK, without which a FIFO that has an image extension would block forever."""
    return os.open(path, flags | os.O_NONBLOCK)


def _advance_mtime(file: Path, previous_version: str) -> None:
    """Make the modification time of `file` later than the one in `previous_version`.

    With coarse file timestamps, two consecutive writes of equal size could otherwise have one version.
    """
    previous_mtime_ns = int(previous_version.partition("-")[2])
    mtime_ns = max(file.stat().st_mtime_ns, previous_mtime_ns + MIN_MTIME_INCREMENT_NS)
    os.utime(file, ns=(mtime_ns, mtime_ns))


@tenacity.retry(
    stop=tenacity.stop_after_delay(LOCK_TIMEOUT_SECONDS),
    wait=tenacity.wait_fixed(LOCK_POLL_INTERVAL_SECONDS),
    reraise=True,
)
def _acquire_lock(file_descriptor: int) -> None:
    """Acquire an exclusive lock by polling, so that a suspended owner causes a timeout and not a hang."""
    fcntl.flock(file_descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
