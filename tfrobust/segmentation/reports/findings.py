"""What a user should know first about a run. Each check says nothing where nothing is wrong."""

from __future__ import annotations

import collections
import dataclasses
import os
from collections.abc import Iterator, Sequence

import numpy as np

from tfrobust.faults import counted, remedy_for
from tfrobust.segmentation.reports.run_facts import RunFacts
from tfrobust.segmentation.reports.wrong_masks import SUSPECT
from tfrobust.segmentation.scores.samples import class_ious, independent_groups

_HARDLY = 0.01  # Of a class's labelled pixels: fewer predicted ones count as none.
_UNLEARNED = 0.1
_RISE = 0.02
_LOSS_FALL = 0.05
_DECLINE = 0.05
_GAP = 0.15
_FEWEST_FILES = 10
_WIDEST_INTERVAL = 0.1
_MANY_LOST = 0.05
_MOST_NAMED = 5


@dataclasses.dataclass(frozen=True)
class Finding:
    """One thing that is wrong with a run.

    Attributes:
        code: A stable word, such as `still_rising`.
        title: What is wrong, in one sentence.
        evidence: The figures that show it.
        advice: What to do next.
    """

    code: str
    title: str
    evidence: str
    advice: str

    def __str__(self) -> str:
        return f"{self.title} {self.evidence} Next: {self.advice}"


def findings_of(facts: RunFacts) -> list[Finding]:
    """Returns the findings: about the model, then about trust in its score, then about the data."""
    checks = (
        *(_unpredicted, _wrong_task, _still_rising, _drifted),
        *(_leaked, _small_validation, _unvalidated),
        *(_wrong_masks, _dropped, _biased, _skipped),
    )
    return [finding for check in checks for finding in check(facts)]


def _unpredicted(facts: RunFacts) -> Iterator[Finding]:
    matrix, names = np.array(facts.metrics["confusion_matrix"]), facts.names
    labelled, predicted = matrix.sum(axis=1), matrix.sum(axis=0)
    missed = np.flatnonzero(predicted < _HARDLY * labelled)
    top, split = int(predicted.argmax()), facts.metrics["split"]
    if missed.size and predicted.sum() - predicted[top] < _HARDLY * labelled[missed].sum():
        yield Finding(
            "one_class",
            f"The model predicts {names[top]} everywhere.",
            f"That class has {_share(predicted[top], predicted.sum())} of the predicted pixels of "
            f"the {split} split, and {_share(labelled[top], labelled.sum())} of the labelled ones.",
            "Check in the report that the masks fit their images. If they do, train for longer, "
            "raise class_balance, or lower --learning-rate.",
        )
    elif (score := _foreground_iou(facts)) < _UNLEARNED:
        yield Finding(
            "not_learned",
            "The model has not learned.",
            f"Without the commonest class, its mean IoU on the {split} split is {score:.3f}.",
            "Check in the report that the masks fit their images. If they do, train for longer, "
            "or lower --learning-rate.",
        )
    elif missed.size:
        trained = np.take(facts.class_pixels, missed).sum()
        share = _share(trained, sum(facts.class_pixels))
        yield Finding(
            "never_predicted",
            f"The model never predicts {_listed([names[index] for index in missed], 'or')}.",
            f"The {split} split has {counted(labelled[missed].sum(), 'such pixel')}, and "
            f"{matrix.diagonal()[missed].sum():,} were found. The training masks give "
            f"{'it' if missed.size == 1 else 'them'} {share} of their pixels.",
            "Train for longer, raise class_balance or rare_class_share, or label more examples."
            if trained
            else "Put examples in the training split.",
        )


def _foreground_iou(facts: RunFacts) -> float:
    """Returns the mean IoU of the labelled classes but the commonest, or 1 if there are none."""
    labelled = dict(
        zip(facts.names, np.sum(facts.metrics["confusion_matrix"], axis=1), strict=True)
    )
    commonest = max(labelled, key=labelled.__getitem__)
    rows = facts.metrics["classes"]
    scores = [e["iou"] or 0 for e in rows if labelled[e["name"]] and e["name"] != commonest]
    return float(np.mean(scores or [1]))


def _wrong_task(facts: RunFacts) -> Iterator[Finding]:
    if hint := facts.better_task:
        yield Finding(
            f"try_{hint.task}",
            f"This run {hint.loss}, and its score does not show it.",
            f"{hint.evidence[0].upper()}{hint.evidence[1:]}.",
            f"If that matters, train with --task {hint.task}.",
        )


def _still_rising(facts: RunFacts) -> Iterator[Finding]:
    """Compares the end with two thirds of the way. With few validations, it goes by the loss."""
    scored, evidence = facts.validated, ""
    if len(scored) > 2:
        before = [row for row in scored if row["step"] <= scored[-1]["step"] * 2 / 3] or scored[:1]
        then, now = max(row["val_mean_iou"] for row in before), scored[-1]["val_mean_iou"]
        if now - then > _RISE and now + _RISE > max(row["val_mean_iou"] for row in scored):
            evidence = (
                f"The validation mean IoU rose from {then:.3f} to {now:.3f} after step "
                f"{before[-1]['step']:,.0f} of {scored[-1]['step']:,.0f}."
            )
    elif len(facts.points) > 2 and facts.metrics["best_epoch"] == len(facts.rows) - 1:
        _, middle, end = np.array_split([loss for _, loss, _ in facts.points], 3)
        if middle.mean() - end.mean() > _LOSS_FALL * abs(middle.mean()):
            evidence = (
                f"The training loss fell from {middle.mean():.3g} in the second third of the run "
                f"to {end.mean():.3g} in the last."
            )
    if evidence:
        yield Finding(
            "still_rising",
            "The model was still improving when the run ended.",
            evidence,
            f"Run the same command with more --{facts.measured_in}, and it goes on from here.",
        )


def _drifted(facts: RunFacts) -> Iterator[Finding]:
    train, val = (facts.review.of_split(split) for split in ("train", "val"))
    both = np.array([class_ious(rows, len(facts.names)) for rows in (train, val)])
    both = both[:, ~np.isnan(both).any(axis=0)]
    best = max(facts.validated, key=lambda row: row["val_mean_iou"], default=None)
    evidence = ""
    if both.size and both[0].mean() - both[1].mean() > _GAP:
        evidence = (
            f"On the classes that both have, the mean IoU is {both[0].mean():.3f} on training "
            f"samples and {both[1].mean():.3f} on validation samples."
        )
    elif best is not None:
        last = facts.validated[-1]
        since = [row["val_mean_iou"] for row in facts.validated if row["step"] > best["step"]]
        has_fallen = len(since) > 1 and best["val_mean_iou"] - max(since[-2:]) > _DECLINE
        if has_fallen and last["loss"] < best["loss"]:
            evidence = (
                f"After epoch {best['epoch'] + 1:.0f}, whose model is kept, the training loss fell "
                f"from {best['loss']:.3g} to {last['loss']:.3g}, and the validation mean IoU from "
                f"{best['val_mean_iou']:.3f} to {last['val_mean_iou']:.3f}."
            )
    if evidence:
        yield Finding(
            "drifted",
            "Training and validation have drifted apart.",
            evidence,
            "Check that both splits come from the same kind of images and labels. If they do, add "
            "samples, augment more (rotation, scale, colour), or name a pretrained --encoder.",
        )


def _leaked(facts: RunFacts) -> Iterator[Finding]:
    if leaks := facts.review.leaks:
        copy, original = leaks[0]
        sides = " and ".join(sorted({each.split for each, _ in leaks}, reverse=True))
        among = sum(row.split != "train" for row in facts.review.rows)
        yield Finding(
            "near_duplicates",
            "Near-duplicates lie on both sides of the split, so the score flatters the model.",
            f"{len(leaks):,} of {among:,} held-out samples ({sides}) repeat a picture of another "
            f"split. For example, {_name(copy.name)} is like {_name(original.name)}.",
            "List them with tfrobust audit. Remove the copies, or keep each scene on one side "
            "with --group-by or --splits.",
        )


def _small_validation(facts: RunFacts) -> Iterator[Finding]:
    samples, score = facts.metrics["samples"], facts.metrics["mean_iou"]
    if facts.metrics["split"] != "val":
        yield Finding(
            "no_validation",
            "There is no validation split, so the score flatters the model.",
            f"It was measured on the {counted(samples, 'sample')} that the model was trained on.",
            "Add samples, or give validation data.",
        )
        return
    files, interval = len(independent_groups(facts.scored)) or samples, facts.interval
    if files < _FEWEST_FILES or (interval and interval[1] - interval[0] > _WIDEST_INTERVAL):
        evidence = f"It has {counted(samples, 'sample')}" + f" in {files} files" * (files < samples)
        if interval:
            evidence += (
                f", and the mean IoU of {score:.3f} has a 95% interval of {interval[0]:.3f} to "
                f"{interval[1]:.3f}"
            )
        yield Finding(
            "small_validation",
            "The validation split is too small to trust.",
            f"{evidence}.",
            "Label more samples, hold out more with --val-fraction, or average runs with --fold.",
        )


def _unvalidated(facts: RunFacts) -> Iterator[Finding]:
    labelled = np.array(facts.metrics["confusion_matrix"]).sum(axis=1)
    lacking = np.flatnonzero((labelled == 0) & (np.array(facts.class_pixels) > 0))
    if lacking.size and facts.metrics["split"] == "val":
        trained = np.take(facts.class_pixels, lacking).sum()
        them = "it" if lacking.size == 1 else "them"
        yield Finding(
            "unvalidated_class",
            f"The validation split has no {_listed([facts.names[i] for i in lacking], 'or')}.",
            f"The training masks give {them} {_share(trained, sum(facts.class_pixels))} of their "
            f"pixels, and the score does not say how well the model finds {them}.",
            "Move samples with these classes to the validation split: edit a copy of splits.csv, "
            "and pass it as --splits.",
        )


def _wrong_masks(facts: RunFacts) -> Iterator[Finding]:
    if suspects := [row for row in facts.review.rows if row.suspicion >= SUSPECT]:
        first = suspects[0]
        yield Finding(
            "wrong_masks",
            f"{counted(len(suspects), 'mask')} may be wrong.",
            f"The model disputes {'it' if len(suspects) == 1 else 'them'} far more than the rest. "
            f"The first is that of {_name(first.name)}: {first.dispute_in_words(facts.names)}.",
            "Look at them in the report, and mend them. To train without them, cut a copy of "
            "samples.csv down to their rows, and pass it as --exclude.",
        )


def _dropped(facts: RunFacts) -> Iterator[Finding]:
    lost = {
        (fault.path, fault.item): fault.code
        for fault in facts.faults
        if fault.severity == "error"
        and fault.code not in ("excluded", "missing_image")
        and (fault.path or fault.item is not None)
    }
    total = len(lost) + facts.usable
    if len(lost) > max(_MANY_LOST * total, 1):
        causes = collections.Counter(lost.values()).most_common()
        yield Finding(
            "many_dropped",
            f"{len(lost):,} of {total:,} samples ({len(lost) / total:.0%}) were left out.",
            f"The causes: {_listed([f'{count:,} {code}' for code, count in causes], 'and')}.",
            f"See faults.jsonl. For {causes[0][0]}: {remedy_for(causes[0][0])}",
        )


def _biased(facts: RunFacts) -> Iterator[Finding]:
    if biased := [fault for fault in facts.faults if fault.code == "biased_loss"]:
        title = "Part of the data has lost far more than its share."
        evidence = f"{biased[0].message[0].upper()}{biased[0].message[1:]}."
        yield Finding("biased_loss", title, evidence, remedy_for("biased_loss"))


def _skipped(facts: RunFacts) -> Iterator[Finding]:
    skipped = sum(row["skipped_steps"] for row in facts.rows)
    steps = max((row["step"] for row in facts.rows), default=0)
    codes = [f.code for f in facts.faults if f.stage == "step" and f.severity == "error"]
    if codes and skipped > max(_MANY_LOST * steps, 1):
        code = collections.Counter(codes).most_common(1)[0][0]
        yield Finding(
            "many_skipped",
            f"{skipped:,.0f} of {steps:,.0f} steps were undone.",
            f"The commonest cause is {code}.",
            remedy_for(code),
        )


def _share(part: float, whole: float) -> str:
    share = part / max(whole, 1)
    return "under 0.1%" if 0 < share < 0.001 else f"{share:.1%}"


def _listed(names: Sequence[str], word: str) -> str:
    if len(names) > _MOST_NAMED + 1:
        names = [*names[:_MOST_NAMED], f"{len(names) - _MOST_NAMED:,} others"]
    return f"{', '.join(names[:-1])} {word} {names[-1]}" if len(names) > 1 else names[0]


def _name(path: str) -> str:
    """Returns a file with its folder, which often tells the split."""
    return os.path.join(os.path.basename(os.path.dirname(path)), os.path.basename(path))
