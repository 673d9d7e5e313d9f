import json

from pipelines.storage import resolve_path
from pipelines.storage.lease import LeaseOwner
from pipelines.tables.state import TableState

FORMAT_1_STATE = {
    "format_version": 1,
    "source": "s3://shop/images",
    "model_id": "abc",
    "holder": {"run_id": "run", "host": "node", "process_space": "namespace", "pid": 7, "expires": 1.5},
    "intent": "_staging/egparse/0.intent",
}


def test_state_keeps_the_keys_of_format_1(tmp_path):
    (tmp_path / "_state.json").write_text(json.dumps(FORMAT_1_STATE))
    state = TableState.read(resolve_path(tmp_path))
    assert state == TableState(
        format_version=1,
        owner=LeaseOwner(run_id="run", host="node", pid_namespace_id="namespace", pid=7, expires_at=1.5),
        source="s3://shop/images",
        model_id="abc",
        pending_commit="_staging/egparse/0.intent",
    )
    assert state.to_dict() == FORMAT_1_STATE | {"pending_files": ()}
