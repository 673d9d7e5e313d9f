"""Serialization of the Arrow tables that processes exchange."""

import pyarrow as pa


def serialize_table(table: pa.Table) -> bytes:
    """Encode `table` as a zstd-compressed Arrow IPC stream."""
    sink = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression="zstd")
    with pa.ipc.new_stream(sink, table.schema, options=options) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


def deserialize_table(data: bytes) -> pa.Table:
    """Decode the result of `serialize_table`."""
    options = pa.ipc.IpcReadOptions(use_threads=False)  # for a small table, threads double the CPU time
    return pa.ipc.open_stream(data, options=options).read_all()
