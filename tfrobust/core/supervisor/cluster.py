"""The environment of each worker of a cluster on this machine: its `TF_CONFIG`, and its GPUs."""

from __future__ import annotations

import contextlib
import json
import socket
from collections.abc import Sequence

from tfrobust.core.supervisor.gpus import VISIBLE_VARIABLE, visible_gpus
from tfrobust.faults import counted, say


def gpu_variables(workers: int) -> list[dict[str, str]]:
    """Divides the GPUs equally among the workers. Where there are too few, workers share them."""
    gpus = visible_gpus() if workers > 1 else []
    if not gpus:
        return [{}] * workers
    if each := len(gpus) // workers:
        shares = (gpus[index * each : (index + 1) * each] for index in range(workers))
        return [{VISIBLE_VARIABLE: ",".join(share)} for share in shares]
    say(f"{workers} workers share {counted(len(gpus), 'GPU')}, which is slower than one on each")
    # TensorFlow would take all of a GPU's memory at once, and NCCL refuses a GPU that is shared.
    sharing = {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "TFROBUST_SHARED_GPU": "1"}
    return [{VISIBLE_VARIABLE: gpus[index % len(gpus)], **sharing} for index in range(workers)]


def free_ports(count: int) -> list[int]:
    """Returns ports that nothing uses at present."""
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for each in sockets:
            each.bind(("127.0.0.1", 0))
        return [each.getsockname()[1] for each in sockets]


def cluster_variables(ports: Sequence[int], index: int) -> dict[str, str]:
    """Returns the `TF_CONFIG` of one worker. NCCL has ports of its own, and gets loopback."""
    cluster = {"worker": [f"127.0.0.1:{port}" for port in ports]}
    config = {"cluster": cluster, "task": {"type": "worker", "index": index}}
    return {"TF_CONFIG": json.dumps(config), "NCCL_SOCKET_IFNAME": "lo"}
