"""The folder of a run: what may be written there, and by whom. Nothing here loads TensorFlow."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import os
import shutil
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from tfrobust.core.storage import (
    LEASE_NAME,
    LOCK_NAME,
    PARTIAL_PREFIX,
    WorkingFolder,
    explaining_full_disk,
    fingerprint_files,
    held_folder,
    is_remote,
    write_bytes,
)
from tfrobust.core.storage.outage import Outages
from tfrobust.faults import Accountant, FaultLog, UsageError, say, with_paths
from tfrobust.segmentation.data.data_options import (
    PLACE_KEYS,
)
from tfrobust.segmentation.learner import toml_file
from tfrobust.segmentation.learner.config import (
    DEFAULT_EPOCHS,
    LENGTH_KEYS,
    PATH_KEYS,
    POLICY_KEYS,
    LearnerConfig,
)
from tfrobust.segmentation.learner.planning.plan import HEADING, Plan

CONFIG = "config.toml"
DATA = "data.json"
SPLITS = "splits.csv"
SAMPLES = "samples.csv"
CASES = "cases.csv"
FAULTS = "faults.jsonl"
HISTORY = "history.csv"
METRICS = "metrics.json"
MODEL = "model.keras"
CHECKPOINTS = "checkpoints"
TENSORBOARD = "tensorboard"
REPORT = "report.html"
BUNDLE = "bundle.zip"
FOLD = "fold-"

_HEADER = b"# The configuration of a tfrobust run.\n"
_FIRST_FILES = (DATA, SPLITS, FAULTS, HISTORY, TENSORBOARD)
# The supervisor's files, and what a file system or a desktop puts in an empty folder.
_HARMLESS = (
    LOCK_NAME,
    LEASE_NAME,
    "restarts.jsonl",
    "crashes.json",
    "lost+found",
    ".DS_Store",
    "Thumbs.db",
)
_FREE_KEYS = frozenset(
    {"out", "exclude", "max_pixels", "cache_megabytes", "tile_size", "validate_every"}
    | {*POLICY_KEYS, "checkpoint_every", "strategy", "precision", "onednn", "max_restarts"}
)


@dataclasses.dataclass(frozen=True)
class RunFolder(WorkingFolder):
    """A folder that this process holds.

    Attributes:
        precision: What the run is held to, or `auto` if each start may choose.
        plan: The plan of the run that goes on here, or `None` if it begins.
        data: The content of `data.json` as the run was found, or nothing.
    """

    precision: str = "auto"
    plan: Plan | None = None
    data: bytes = b""

    def write_config(self, config: LearnerConfig, reasons: Sequence[str]) -> None:
        """Writes `config.toml`, with the `reasons` for its plan as comments."""
        with self.writing(CONFIG) as path:
            write_bytes(path, config_text(self.held(config), reasons).encode())

    def held(self, config: LearnerConfig) -> LearnerConfig:
        """Returns `config` in the precision that the run is held to, if there is one."""
        return config if self.precision == "auto" else config.replace(precision=self.precision)

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Yields the path of a file that training can do without, as when the disk is full."""
        self.confirm()
        try:
            yield self.path / name
        except OSError as error:
            say(f"warning: cannot write {name} ({error.strerror or error}); training goes on")


@contextlib.contextmanager
def opened(
    config: LearnerConfig, fastest: str = "float32", planned: Collection[str] = ()
) -> Iterator[RunFolder]:
    """Holds `config.out` for a new run or for the same run again, and writes `config.toml`.

    `fastest` is the precision that `auto` would choose for a new run on this machine. `planned` are
    the keys that a plan may choose.
    """
    assert config.out is not None
    with explaining_full_disk(config.out), held_folder(config.out) as folder:
        waiting = Accountant(config.policy(), FaultLog(echo=False))
        Outages(waiting, holding="the run").insist(functools.partial(_look_into, folder.path))
        check(folder.path, config, planned)
        if (folder.path / CONFIG).exists() and not _has_progress(folder.path):
            _clear(folder.path)
        _follow_moves(folder.path, config)
        run = RunFolder(
            **vars(folder),
            precision=_precision(folder.path, config, fastest),
            plan=stored_plan(folder.path, config, planned),
            data=_content(folder.path / DATA),
        )
        if run.plan is None:
            run.write_config(config, ())
        else:
            run.write_config(run.plan.applied_to(config), _comments(folder.path))
        yield run


def _look_into(path: Path) -> None:
    """Raises `OSError` while what says whether a run is here cannot be read."""
    _has_progress(path)
    for name in (CONFIG, DATA):
        _content(path / name)


def _content(path: Path) -> bytes:
    return path.read_bytes() if path.is_file() else b""


def config_text(config: LearnerConfig, comments: Sequence[str] = ()) -> str:
    """Returns the content of `config.toml`."""
    notes = "".join(f"# {line}\n" for line in comments)
    return _HEADER.decode() + notes + toml_file.render(config.to_settings()).decode()


def stored_plan(path: Path, config: LearnerConfig, planned: Collection[str]) -> Plan | None:
    """Returns the values of the keys `planned`, or `None` if no run has saved anything here."""
    if not (_has_progress(path) and (path / CONFIG).is_file()):
        return None
    if not any(line.startswith(HEADING) for line in _comments(path)):
        return Plan()
    stored = _stored_config((path / CONFIG).read_bytes(), config)
    return Plan.of(stored, planned, f"as stored in {config.out}/{CONFIG}")


def _comments(path: Path) -> list[str]:
    lines = (path / CONFIG).read_bytes().decode(errors="replace").splitlines()[1:]
    return [line[2:] for line in lines if line.startswith("# ")]


def check(path: Path, config: LearnerConfig, planned: Collection[str] = ()) -> None:
    """Refuses a folder that holds something else, or a run that was configured otherwise."""
    if not path.is_dir():
        return
    if config.exclude and os.path.realpath(config.exclude) == os.path.realpath(path / SAMPLES):
        raise UsageError(
            f"This run would overwrite {config.exclude}, which --exclude names. "
            "Give it a copy under another name."
        )
    try:
        names = {each.name for each in path.iterdir() if not each.name.startswith(PARTIAL_PREFIX)}
        stored = _content(path / CONFIG)
    except OSError as error:
        raise UsageError(f"Cannot read {config.out}: {error.strerror}. Choose another.") from error
    is_run = stored.startswith(_HEADER.strip())
    if is_run and _has_progress(path):
        plan = stored_plan(path, config, planned) or Plan()
        _refuse_changes(path, stored, plan.applied_to(config))
    elif foreign := names - {*_HARMLESS, *((CONFIG, CHECKPOINTS, *_FIRST_FILES) if is_run else ())}:
        raise UsageError(
            f"{config.out} holds something other than a run ({min(foreign)}). "
            "Choose a new or empty folder for --out."
        )


def check_folds(config: LearnerConfig) -> None:
    """Refuses a folder for all folds that holds anything else. Each checks its own settings."""
    path = Path(str(config.out))
    names = {each.name for each in path.iterdir()} if path.is_dir() else set()
    own = {name for name in names if name.startswith((FOLD, PARTIAL_PREFIX))}
    if foreign := names - own - {*_HARMLESS, *((CONFIG, METRICS, CASES, BUNDLE) if own else ())}:
        raise UsageError(
            f"{config.out} holds something other than folds ({min(foreign)}). "
            "Choose a new or empty folder for --out."
        )


def _precision(path: Path, config: LearnerConfig, fastest: str) -> str:
    """Returns the precision to store. A run keeps float16, whose checkpoints hold a loss scale."""
    if config.precision != "auto":
        return config.precision
    if _has_progress(path):
        return _stored_config((path / CONFIG).read_bytes(), config).precision
    return "float16" if fastest == "float16" else "auto"


def _stored_config(text: bytes, config: LearnerConfig) -> LearnerConfig:
    origin = f"{config.out}/{CONFIG}"
    # A run from before there was a choice was trained in float32.
    settings = {"precision": "float32", **toml_file.parse(text, origin=origin)}
    return LearnerConfig.from_settings(settings, origin=origin)


def _has_progress(path: Path) -> bool:
    """A folder that cannot be listed raises, since a run with no progress is cleared."""
    saved = os.listdir(path / CHECKPOINTS) if (path / CHECKPOINTS).is_dir() else []
    return (path / MODEL).exists() or any(not name.startswith(".") for name in saved)


def _clear(path: Path) -> None:
    """Removes what a start that saved nothing has left, which may be about other data."""
    shutil.rmtree(path / TENSORBOARD, ignore_errors=True)
    for name in set(_FIRST_FILES) - {TENSORBOARD}:
        (path / name).unlink(missing_ok=True)


def _refuse_changes(path: Path, stored: bytes, config: LearnerConfig) -> None:
    old, new = (_stored_config(text, config) for text in (stored, config_text(config).encode()))
    before, after = _comparable(old), _comparable(new)
    if "float16" in (old.precision, new.precision) and new.precision != "auto":
        before["precision"], after["precision"] = old.precision, new.precision
    changed = [key for key in before if before[key] != after[key]]
    for key in set(LENGTH_KEYS).intersection(changed):
        was, now = before[key], after[key]
        if isinstance(was, int | float) and isinstance(now, int | float) and now > was:
            changed.remove(key)
    moved = {key for key in PATH_KEYS if key in changed and _has_moved(before[key], after[key])}
    if all(_holds_an_image_of(path, after[key]) for key in moved & {"data", "images"}):
        changed = [key for key in changed if key not in moved]
    if "learning_rate" in changed and _has_diverged(path):
        changed.remove("learning_rate")
    if changed:
        changes = (
            f"{key} was {_shown(before[key])} and is {_shown(after[key])}" for key in changed
        )
        raise UsageError(
            f"{config.out} holds a run with another configuration: {'; '.join(changes)}. "
            "Give the same settings to resume it, more epochs or minutes to extend it, "
            "or another --out."
        )


def _has_moved(then: object, now: object) -> bool:
    """Returns whether a file or folder is gone from where it was, or has a copy where it is now."""
    if not (isinstance(then, str) and isinstance(now, str) and os.path.isabs(then)):
        return False
    if not os.path.exists(then):
        return os.path.exists(now) or is_remote(now)
    trees = ([Path(top), *sorted(Path(top).rglob("*"))] for top in (then, now))
    old, new = (fingerprint_files([path for path in tree if path.is_file()]) for tree in trees)
    return old == new


def _follow_moves(path: Path, config: LearnerConfig) -> None:
    """Names the log's files as they are called now, so that moved data is not logged twice."""
    if not ((path / CONFIG).is_file() and (path / FAULTS).is_file()):
        return
    stored = _stored_config((path / CONFIG).read_bytes(), config)
    configs = stored, config.with_absolute_paths(), config
    places = ([getattr(each, key) for each in configs] for key in PLACE_KEYS)
    moves = {then: given for then, now, given in places if then and now and then != now}

    def rename(file: str) -> str:
        for then, now in moves.items():
            if Path(os.path.abspath(file)).is_relative_to(then):
                return os.path.join(now, os.path.relpath(file, then))
        return file

    faults = list(FaultLog(path / FAULTS))
    if (renamed := [with_paths(fault, rename) for fault in faults]) != faults:
        lines = (json.dumps(fault.to_dict()) + "\n" for fault in renamed)
        write_bytes(path / FAULTS, "".join(lines).encode())


def _holds_an_image_of(run: Path, folder: object) -> bool:
    """Returns whether a local `folder` has a file named as one that `run` has surveyed."""
    try:
        pairs = json.loads((run / DATA).read_bytes())["survey"]["pairs"]
    except (OSError, ValueError, TypeError):
        return True
    names = {os.path.basename(pair["image"]) for pair in pairs}
    found = (files for _, _, files in os.walk(str(folder), followlinks=True))
    return is_remote(str(folder)) or any(not names.isdisjoint(files) for files in found)


def _has_diverged(path: Path) -> bool:
    faults = FaultLog(path / FAULTS) if (path / FAULTS).is_file() else ()
    return any((fault.code, fault.severity) == ("diverged", "error") for fault in faults)


def _comparable(config: LearnerConfig) -> dict[str, object]:
    values = config.model_dump(exclude=set(_FREE_KEYS))
    return values | {
        "epochs": None if config.minutes or config.steps else config.epochs or DEFAULT_EPOCHS
    }


def _shown(value: object) -> str:
    return "not set" if value is None else json.dumps(value, ensure_ascii=False)
