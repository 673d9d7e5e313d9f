from dataclasses import replace

import pytest

from egmodel.errors import EgparseError
from pipelines.storage import resolve_path
from pipelines.storage.lease import STATE_FILENAME, Lease, LeaseLostError, LeaseOwner, LeaseState


def test_update_after_takeover_raises_and_keeps_new_owner(tmp_path, monkeypatch):
    directory = resolve_path(tmp_path)
    with Lease(directory, "stalled", LeaseState) as stalled_lease:
        with monkeypatch.context() as patch:
            patch.setattr(LeaseOwner, "is_alive", lambda owner: False)
            new_lease = Lease(directory, "new", LeaseState).__enter__()
        with pytest.raises(LeaseLostError):
            stalled_lease.renew()
    assert LeaseState.read(directory).is_held_by("new")
    new_lease.__exit__()
    assert LeaseState.read(directory).owner is None


def test_renew_succeeds_after_lost_response(tmp_path):
    directory = resolve_path(tmp_path)
    state_file = directory / STATE_FILENAME
    with Lease(directory, "run", LeaseState) as lease:
        # The file gets a version that the lease has not seen, as after a write whose response was lost.
        state_file.write_if_match(*state_file.read_with_version())
        lease.renew()
        assert LeaseState.read(directory) == lease.state


def test_owner_in_other_pid_namespace_is_alive_until_expiry(tmp_path):
    with Lease(resolve_path(tmp_path), "run", LeaseState) as lease:
        nonexistent_pid = 2**30
        exited_owner = replace(lease.state.owner, pid=nonexistent_pid)
    remote_owner = replace(exited_owner, pid_namespace_id="another host")
    assert not exited_owner.is_alive()
    assert remote_owner.is_alive()
    assert not replace(remote_owner, expires_at=0).is_alive()


@pytest.mark.parametrize("content", [b"not json", b"[]", b'{"name": "another program"}'])
def test_foreign_state_file_is_rejected_and_unchanged(tmp_path, content):
    (tmp_path / STATE_FILENAME).write_bytes(content)
    with pytest.raises(EgparseError, match="not an egparse state file"):
        Lease(resolve_path(tmp_path), "run", LeaseState).__enter__()
    assert (tmp_path / STATE_FILENAME).read_bytes() == content
