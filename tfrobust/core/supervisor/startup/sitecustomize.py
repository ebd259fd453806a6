"""Records how a supervised Python ends: status 1 alone does not tell a bug from `os._exit(1)`.

Python imports this as it starts, whatever its version and whether or not it has tfrobust. The
script sees the path, the environment and the `sitecustomize` that it would have seen without it.
"""

from __future__ import annotations

import atexit
import contextlib
import importlib
import json
import os
import sys
from types import TracebackType


def _record_ending(path: str) -> None:
    pid = os.getpid()
    previous_hook = sys.excepthook

    def write(error: BaseException | None, *, ended: bool) -> None:
        if os.getpid() != pid:
            return
        kinds = [] if error is None else [kind.__name__ for kind in type(error).__mro__]
        text = str(error or "")  # TensorFlow gives the cause last, after a long traceback.
        message = text[:2000] + text[2000:][-2000:]
        ending = {"pid": pid, "ended": ended, "kinds": kinds, "message": message}
        with contextlib.suppress(OSError):
            with open(path + ".new", "w") as file:
                json.dump(ending, file)
            os.replace(path + ".new", path)

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        previous_hook(kind, error, trace)
        if error is vars(sys).get("last_value"):
            write(error, ended=True)

    write(None, ended=False)
    sys.excepthook = hook
    atexit.register(lambda: write(vars(sys).get("last_value"), ended=True))


def _step_aside() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    rest = [entry for entry in os.environ.pop("PYTHONPATH", "").split(os.pathsep) if entry != here]
    if rest:
        os.environ["PYTHONPATH"] = os.pathsep.join(rest)
    this = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    if "TFROBUST_ENDING" in os.environ:
        _record_ending(os.environ.pop("TFROBUST_ENDING"))
    _step_aside()
