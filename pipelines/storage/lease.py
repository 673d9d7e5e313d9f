"""A lease that gives one run at a time write access to a directory.

The lease is stored in the directory's `_state.json`, which names its owner and an expiry time. It
needs no lock service, because the file changes only through conditional writes:

- Acquisition. A run reads the file and, unless its owner is alive, writes itself as the owner,
  conditional on the version that it read. Of two concurrent runs, only one write succeeds.
- Renewal. A background thread extends the expiry time at a fixed interval.
- Takeover. The lease of a crashed or stalled owner is free when it expires, or immediately if the
  owner ran in the same PID namespace and has exited.
- Fencing. A takeover changes the file's version, so every later update by the previous owner
  raises `LeaseLostError`. A successful update therefore proves that no takeover has happened.

A subclass of `LeaseState` stores further fields in the same file, so that changing them and
verifying ownership are one atomic write. `pipelines.tables.writer` builds its commits on this.
"""

import json
import logging
import os
import socket
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import psutil

from egmodel.errors import EgparseError
from pipelines.storage.base import NotFoundError, StorageError, StoragePath, WriteConflictError
from pipelines.storage.local import LocalPath
from pipelines.storage.probe import verify_conditional_writes

logger = logging.getLogger(__name__)

STATE_FILENAME = "_state.json"
LEASE_DURATION_SECONDS = 45.0
RENEWALS_PER_LEASE_DURATION = 5
MAX_CONFLICT_COUNT = 8


class LeaseLostError(EgparseError):
    """Another run has acquired the lease."""


def get_pid_namespace_id() -> str:
    """Return an id that two processes share only if each can look up the other by its PID."""
    try:
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        namespace = os.readlink("/proc/self/ns/pid")
    except OSError:  # no procfs, as on macOS
        return socket.gethostname()
    return f"{boot_id} {namespace}"


@dataclass(frozen=True, kw_only=True)
class LeaseOwner:
    """The process that holds a lease.

    Attributes:
        run_id: The id of its run.
        host: Its host name, for error messages.
        pid_namespace_id: Its result of `get_pid_namespace_id`.
        pid: Its process id.
        expires_at: The Unix time at which the lease expires unless it is renewed.
    """

    run_id: str
    host: str
    pid_namespace_id: str
    pid: int
    expires_at: float

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        """Create an owner from the result of `to_dict`."""
        return cls(
            run_id=stored["run_id"],
            host=stored["host"],
            pid_namespace_id=stored["process_space"],
            pid=stored["pid"],
            expires_at=stored["expires"],
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the fields under the keys that `_state.json` uses."""
        return {
            "run_id": self.run_id,
            "host": self.host,
            "process_space": self.pid_namespace_id,
            "pid": self.pid,
            "expires": self.expires_at,
        }

    def is_alive(self) -> bool:
        """Return False if the lease has expired or the process is known to have exited."""
        if time.time() > self.expires_at:
            return False
        if self.pid_namespace_id != get_pid_namespace_id():  # the PID cannot be checked from here
            return True
        try:
            return psutil.Process(self.pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False


@dataclass(frozen=True, kw_only=True)
class LeaseState:
    """The content of `_state.json`.

    Attributes:
        owner: The process that last acquired the lease, or None if the lease was released.
    """

    owner: LeaseOwner | None = None

    @classmethod
    def from_dict(cls, stored: dict[str, Any], directory: StoragePath) -> Self:
        """Create a state from the result of `to_dict`.

        Args:
            stored: The parsed content of `_state.json`.
            directory: The directory of that file, for error messages.

        Returns:
            The state.
        """
        stored_owner = stored["holder"]
        return cls(owner=LeaseOwner.from_dict(stored_owner) if stored_owner else None)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields under the keys that `_state.json` uses."""
        return {"holder": self.owner.to_dict() if self.owner else None}

    @classmethod
    def read_with_version(cls, directory: StoragePath) -> tuple[Self, str | None]:
        """Read the state of a directory.

        Args:
            directory: The directory that contains `_state.json`.

        Returns:
            The state and the file's version; the default state and None if there is no file.

        Raises:
            EgparseError: The file is not a valid state file.
        """
        state_file = directory / STATE_FILENAME
        try:
            data, version = state_file.read_with_version()
        except NotFoundError:
            return cls(), None
        try:
            return cls.from_dict(json.loads(data), directory), version
        except (ValueError, KeyError, TypeError):
            raise EgparseError(
                f"{state_file} is not an egparse state file. Use another output directory."
            ) from None

    @classmethod
    def read(cls, directory: StoragePath) -> Self:
        """Return the state from `read_with_version`, without the version."""
        state, _ = cls.read_with_version(directory)
        return state

    def is_held_by(self, run_id: str) -> bool:
        """Return whether the run `run_id` owns the lease and is alive."""
        return self.owner is not None and self.owner.run_id == run_id and self.owner.is_alive()


class Lease[StateT: LeaseState]:
    """A context manager that acquires a directory's lease, renews it, and releases it on exit.

    Entering raises `EgparseError` if another live run holds the lease, or if the storage service does not
    enforce conditional writes. It does not wait.

    Args:
        directory: The directory to protect.
        run_id: The id of the run that acquires the lease.
        state_class: `LeaseState`, or the subclass that this directory's `_state.json` contains.

    Attributes:
        state: The state that this process last wrote. It is set on entry.
    """

    state: StateT

    def __init__(self, directory: StoragePath, run_id: str, state_class: type[StateT]) -> None:
        self.directory = directory
        self._state_class = state_class
        self._owner = LeaseOwner(
            run_id=run_id,
            host=socket.gethostname(),
            pid_namespace_id=get_pid_namespace_id(),
            pid=os.getpid(),
            expires_at=0,  # set by each update
        )
        self._state_version: str | None = None
        self._update_lock = threading.Lock()
        self._stop_event = threading.Event()

    def __enter__(self) -> Self:
        if not isinstance(self.directory, LocalPath):
            verify_conditional_writes(self.directory)
        self._acquire()
        self._renewal_thread = threading.Thread(target=self._renew_periodically, daemon=True)
        self._renewal_thread.start()
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._stop_event.set()
        self._renewal_thread.join()
        with suppress(LeaseLostError, StorageError):  # a lease that is not released expires
            self.update(owner=None)

    def update(self, **state_updates: Any) -> None:
        """Change fields of the state and renew the lease, in one conditional write.

        Args:
            **state_updates: The new values, by field name of the state class.

        Raises:
            LeaseLostError: Another run has acquired the lease. Nothing was written.
        """
        with self._update_lock:
            owner = replace(self._owner, expires_at=time.time() + LEASE_DURATION_SECONDS)
            renewed_state = replace(self.state, owner=owner)
            new_state = replace(renewed_state, **state_updates)
            self._write_state(new_state)
            self.state = new_state

    def renew(self) -> None:
        """Verify that this process still owns the lease, and extend its expiry time.

        Raises:
            LeaseLostError: Another run has acquired the lease.
        """
        self.update()

    def _acquire(self) -> None:
        for _ in range(MAX_CONFLICT_COUNT):
            self.state, self._state_version = self._state_class.read_with_version(self.directory)
            owner = self.state.owner
            if owner is not None and owner.is_alive():
                raise EgparseError(
                    f"{self.directory} is being written by run {owner.run_id} (process {owner.pid} on "
                    f"{owner.host}). Wait for that run to finish, or stop it."
                )
            try:
                self.renew()
            except LeaseLostError:  # another run wrote first, so check its state
                continue
            logger.debug("Run %s acquired the lease on %s", self._owner.run_id, self.directory)
            return
        raise self._create_conflict_limit_error()

    def _write_state(self, state: StateT) -> None:
        state_file = self.directory / STATE_FILENAME
        data = json.dumps(state.to_dict(), indent=2).encode()
        for _ in range(MAX_CONFLICT_COUNT):
            try:
                self._state_version = state_file.write_if_match(data, self._state_version)
                return
            except WriteConflictError:
                # If this process is still the stored owner, the conflict is with its own earlier
                # write, which succeeded although the response was lost.
                stored_state, stored_version = self._state_class.read_with_version(self.directory)
                if not self._is_this_process(stored_state.owner):
                    raise LeaseLostError(
                        f"Another run acquired the lease on {self.directory} while this run was "
                        "stalled. This run has committed nothing since then."
                    ) from None
                self._state_version = stored_version
        raise self._create_conflict_limit_error()

    def _create_conflict_limit_error(self) -> StorageError:
        return StorageError(
            f"Cannot update {self.directory / STATE_FILENAME}: the storage service rejected "
            f"{MAX_CONFLICT_COUNT} consecutive conditional writes (If-Match) of its current version."
        )

    def _is_this_process(self, owner: LeaseOwner | None) -> bool:
        return owner is not None and replace(owner, expires_at=0) == self._owner

    def _renew_periodically(self) -> None:
        while not self._stop_event.wait(LEASE_DURATION_SECONDS / RENEWALS_PER_LEASE_DURATION):
            try:
                self.renew()
            except (LeaseLostError, StorageError) as error:  # the main thread's next update raises it
                logger.debug("Cannot renew the lease on %s: %s", self.directory, error)
