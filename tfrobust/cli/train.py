"""`tfrobust train`."""

from __future__ import annotations

import os
import signal
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from tfrobust.cli import label_options as shared
from tfrobust.cli.scores import print_findings, print_scores
from tfrobust.core.liveness import watch
from tfrobust.faults import UsageError, counted, printable

if TYPE_CHECKING:
    from tfrobust.segmentation.learner import LearnerConfig


def _option(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, show_default=False)


def train(
    data: shared.Data = None,
    out: Annotated[str | None, _option("RUN", "The folder or URL to write the run in.")] = None,
    images: shared.Images = None,
    masks: shared.Masks = None,
    val_images: Annotated[str | None, _option("DIR", "The validation images.")] = None,
    val_masks: Annotated[str | None, _option("DIR", "The validation masks.")] = None,
    test_images: Annotated[str | None, _option("DIR", "Images to score once, at the end.")] = None,
    test_masks: Annotated[str | None, _option("DIR", "Their masks.")] = None,
    splits: shared.Splits = None,
    val_fraction: shared.ValFraction = None,
    group_by: shared.GroupBy = None,
    fold: shared.Fold = None,
    regions: shared.Regions = None,
    config: Annotated[str | None, _option("FILE.toml", "Settings, which flags override.")] = None,
    plan: Annotated[bool, typer.Option("--plan", help="Print the plan, and stop.")] = False,
    task: shared.Task = None,
    dims: Annotated[int | None, _option("N", "2 for images and slices, or 3 for volumes.")] = None,
    model: Annotated[str | None, _option("NAME", "The architecture. Default: planned.")] = None,
    encoder: Annotated[str | None, _option("NAME", "Pretrained, such as resnet18.")] = None,
    epochs: Annotated[int | None, _option("N", "How many epochs. Default: 30.")] = None,
    minutes: Annotated[float | None, _option("M", "How long, in place of --epochs.")] = None,
    batch_size: Annotated[int | None, _option("N", "The samples in a step.")] = None,
    learning_rate: Annotated[float | None, _option("X", "The peak of the schedule.")] = None,
    resize: Annotated[str | None, _option("HxW", "Resize every pair first.")] = None,
    crop_size: Annotated[int | None, _option("N", "The side of the training crops.")] = None,
    max_fault_fraction: Annotated[
        float | None, _option("X", "Stop when a greater share is bad. Default: 0.25.")
    ] = None,
    seed: Annotated[int | None, _option("N", "Of weights, order and crops. Default: 0.")] = None,
    deterministic: Annotated[
        bool, typer.Option("--deterministic", help="Make runs repeat bit for bit.")
    ] = False,
    checkpoint_every: Annotated[
        int | None, _option("STEPS", "Default: each minute, and after each epoch.")
    ] = None,
    exclude: shared.Exclude = None,
    strategy: Annotated[
        str | None, _option("NAME", "auto (the default), one, mirrored, multi-worker or tpu.")
    ] = None,
    precision: Annotated[
        str | None, _option("TYPE", "auto (the default), float32, or mixed float16 or bfloat16.")
    ] = None,
    workers: Annotated[int | None, _option("N", "Start a local cluster of N processes.")] = None,
    max_restarts: Annotated[
        int | None, _option("N", "Give up after N restarts in a row without progress.")
    ] = None,
    classes: shared.Classes = None,
    ignore_label: shared.IgnoreLabel = None,
    binary: shared.Binary = False,
    mask_suffix: shared.MaskSuffix = None,
    label_field: shared.LabelField = None,
    max_pixels: shared.MaxPixels = None,
) -> None:
    """Train a segmentation model. The same command again resumes it."""
    flags = {
        key: value for key, value in locals().items() if value is not None and value is not False
    }

    if sys.platform != "win32":  # A scheduler's request to save may come before there is a loop.
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)

    import psutil

    from tfrobust.segmentation.learner import LearnerConfig
    from tfrobust.segmentation.learner.config import STARTED_VARIABLE
    from tfrobust.segmentation.learner.onednn import choose_onednn

    base = LearnerConfig() if config is None else LearnerConfig.from_toml(config)
    settings = base.replace(**{key: flags[key] for key in flags.keys() - {"config", "plan"}})
    if plan:
        _print_plan(settings)
        return
    if settings.out is None:
        raise UsageError("No run folder was given. Pass --out RUN.")
    os.environ.setdefault(STARTED_VARIABLE, str(psutil.Process().create_time()))
    choose_onednn(settings)
    if watch.supervised() or sys.platform == "win32":
        _train_here(settings)
    else:
        raise typer.Exit(_supervise(settings.with_absolute_paths(), flags))


def _print_plan(config: LearnerConfig) -> None:
    from tfrobust.segmentation.learner import Learner

    with tempfile.TemporaryDirectory() as empty:  # With a run folder, data is split for training.
        print(Learner(config.replace(out=config.out or empty)).plan())


def _supervise(config: LearnerConfig, flags: dict[str, Any]) -> int:
    """Refuses what it can without loading TensorFlow, then runs this command in a child."""
    from tfrobust.core import supervisor
    from tfrobust.core.storage import is_remote
    from tfrobust.segmentation.data.data_options import PLACE_KEYS
    from tfrobust.segmentation.learner import folders, run_folder
    from tfrobust.segmentation.learner.planning.plan import open_keys

    assert config.out is not None
    is_new = not Path(config.out, run_folder.DATA).exists()
    if is_new and not any(is_remote(getattr(config, key) or "") for key in PLACE_KEYS):
        folders.options_of(config).discover()
    if config.folds:
        run_folder.check_folds(config)
    elif not is_remote(config.out):
        run_folder.check(Path(config.out), config, open_keys(config))
    words = [
        f"--{key.replace('_', '-')}" + ("" if value is True else f"={value}")
        for key, value in flags.items()
        if key != "data"
    ]
    words += [] if "data" not in flags else ["--", flags["data"]]
    restarts = config.max_restarts
    return supervisor.supervise(
        [sys.executable, "-m", "tfrobust", "train", *words],
        workers=1 if os.environ.get("TF_CONFIG") and "workers" not in flags else config.workers,
        max_restarts=supervisor.DEFAULT_MAX_RESTARTS if restarts is None else restarts,
        state_dir=config.out,
    )


def _train_here(config: LearnerConfig) -> None:
    signal.signal(signal.SIGTERM, _leave)

    from tfrobust.segmentation.learner import Learner

    learner = Learner(config)
    learner.train()
    if not learner.is_chief or learner.metrics is None:
        return
    print_findings(learner.findings)
    for metrics in filter(None, (learner.metrics, learner.metrics.get("test"))):
        print_scores(metrics)
        print()
    if config.folds:
        print(printable(f"Every case: {os.path.join(str(config.out), 'cases.csv')}"))
        config = config.replace(out=os.path.join(str(config.out), "fold-*"))
    if errors := sum(fault.severity == "error" for fault in learner.faults):
        where = os.path.join(str(config.out), "faults.jsonl")
        print(printable(f"Left out for {counted(errors, 'fault')}: see {where}"))
    print(printable(f"Report: {os.path.join(str(config.out), 'report.html')}"))


def _leave(number: int, _frame: object) -> NoReturn:
    """Unwinds, so that a remote run folder is uploaded before the process ends."""
    signal.signal(number, signal.SIG_IGN)  # It may come twice: directly, and from the supervisor.
    sys.exit(128 + number)
