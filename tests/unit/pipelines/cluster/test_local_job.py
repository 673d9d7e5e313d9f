import os
import subprocess

import psutil

from pipelines.cluster.local_job import kill_session
from tests.fixtures.processes import find_processes, wait_until


def test_kill_session_kills_process_forked_after_first_scan(monkeypatch):
    # The shell forks when its standard input closes. `set -m` gives the child its own process group.
    script = "set -m; read; sleep 60 & echo $!; wait"
    list_pids = psutil.pids
    child_session_ids = []

    def list_pids_then_fork():
        pids = list_pids()
        if not child_session_ids:
            leader.stdin.close()
            child_pid = int(leader.stdout.readline())
            child_session_ids.append(os.getsid(child_pid))
        return pids

    with subprocess.Popen(
        ["bash", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
    ) as leader:
        monkeypatch.setattr(psutil, "pids", list_pids_then_fork)
        kill_session(leader.pid)
    assert child_session_ids == [leader.pid]
    wait_until(lambda: not find_processes(lambda process: os.getsid(process.pid) == leader.pid), timeout=20)
