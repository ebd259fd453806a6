"""The `TF_CONFIG` of a cluster on this machine."""

from __future__ import annotations

import contextlib
import json
import socket


def worker_variables(workers: int) -> list[dict[str, str]]:
    """Returns what to add to each worker's environment. Every call picks ports that are free."""
    if workers == 1:
        return [{}]
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(workers)]
        for each in sockets:
            each.bind(("127.0.0.1", 0))
        cluster = {"worker": [f"127.0.0.1:{each.getsockname()[1]}" for each in sockets]}
    return [
        {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})}
        for index in range(workers)
    ]
