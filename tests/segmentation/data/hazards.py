"""Functions for worker processes, which crash or hang on cue."""

import os
import resource
import signal
import time
from pathlib import Path

import psutil

from tfrobust.segmentation.data.survey.pair_scan import inspect
from tfrobust.segmentation.data.survey.workers import _START


def obey(order):
    if order == "crash" or (isinstance(order, Path) and not order.exists()):
        if isinstance(order, Path):
            order.touch()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.abort()
    if order == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if order == "hang":
        time.sleep(600)
    if order == "bug":
        raise KeyError(order)
    print("a decoder's chatter", flush=True)
    return order


def inspect_or_crash(request):
    for path in filter(None, (request.pair.image, request.pair.mask)):
        if (content := Path(path).read_bytes()) in (b"crash", b"kill"):
            obey(content.decode())
    return inspect(request)


def need_all_memory(item):
    """The first item is killed for as long as there is another worker."""
    if item == 0:
        siblings = (each.as_dict(["cmdline"]) for each in psutil.Process().parent().children())
        obey("kill" if sum(_START in (each["cmdline"] or ()) for each in siblings) > 1 else None)
    return item


def crash(_):
    obey("crash")
