"""Decides the label scheme, once, from the summaries of all masks and the user's options."""

from __future__ import annotations

import dataclasses
import os

from tfrobust.faults import Fault, UsageError
from tfrobust.segmentation.data.labels.class_list import BACKGROUND, MOST_CLASSES, ClassList
from tfrobust.segmentation.data.labels.colours import WHITE, unpack
from tfrobust.segmentation.data.labels.infer_encoding import by_index, infer_encoding, shown_colours
from tfrobust.segmentation.data.labels.label_counts import (
    LabelCounts,
    count_labels,
    find_classes,
    void_value,
)
from tfrobust.segmentation.data.labels.masks import FILL_VALUES, MaskSummary
from tfrobust.segmentation.data.labels.objects import for_objects, refuse_object_numbers
from tfrobust.segmentation.data.labels.scheme import LabelScheme
from tfrobust.segmentation.data.options import LabelOptions

_TWO_NAMES = ("background", "foreground")


@dataclasses.dataclass
class Inference:
    """A scheme, the warnings about it, and in words each choice between two readings."""

    scheme: LabelScheme
    warnings: list[Fault] = dataclasses.field(default_factory=list)
    choices: list[str] = dataclasses.field(default_factory=list)


def infer_scheme(
    masks: list[MaskSummary], options: LabelOptions, declared: ClassList | None
) -> Inference:
    """Decides the scheme. What a file marks as nodata has no say in it."""
    tags = {each.nodata for each in masks if each.nodata is not None and each.nodata in each.labels}
    fills = {value for each in masks for value in each.labels[:8] if value in FILL_VALUES}
    claimed = _claimed(tags | fills, masks, options, declared)
    tags, fills = tags - claimed, fills - claimed
    if tags or fills:
        masks = [each.without(fills | (tags & {each.nodata})) for each in masks]
    found = _infer(masks, options, declared)
    scheme = found.scheme
    unused = [v for v in sorted(tags | fills) if v not in (*scheme.labels, *scheme.ignored)]
    found.scheme = dataclasses.replace(
        scheme, ignored=(*scheme.ignored, *unused), despite_tag=tuple(sorted(claimed))
    )
    if tags:
        found.choices.append(
            f"the masks tag {', '.join(str(scheme.source_of(tag)) for tag in sorted(tags))} as "
            "nodata, so those pixels are ignored. If it is a class, list it in --classes"
        )
    return found


def _claimed(
    values: set[int], masks: list[MaskSummary], options: LabelOptions, declared: ClassList | None
) -> set[int]:
    """Returns those of the nodata values that the user has declared to be classes."""
    if options.binary:
        return values & {0}
    if declared is None or not values:
        return set()
    if declared.has_values or declared.has_colours:
        rows = (entry for entry in declared.entries if not entry.is_void)
        return values & {label for entry in rows for label in (entry.value, entry.colour)}
    others = {label for each in masks for label in each.labels} - values - {255}
    count = len(declared.entries)
    is_counted = max(others, default=0) < count > len(others)
    return {value for value in values if is_counted and 0 <= value < count}


def _infer(
    masks: list[MaskSummary], options: LabelOptions, declared: ClassList | None
) -> Inference:
    blank = infer_encoding(masks)  # A scheme with the masks' encoding, and no classes yet.
    are_palettes = all(each.palette for each in masks if len(each.labels) > 1)
    if blank.by_colour and are_palettes and options.classes and declared:
        blank = blank if declared.has_colours else by_index(masks)
    label_counts = count_labels(masks, blank)
    has_classes = declared is not None and len(declared.entries) > 2
    if options.task == "objects" and (options.binary or not has_classes):
        scheme = _binary_scheme(blank, label_counts, options, declared)
        objects = for_objects(scheme, label_counts)
        if options.binary:
            return Inference(dataclasses.replace(scheme, numbered=objects.numbered))
        is_open = not objects.numbered and len(label_counts.holders) > 2
        choice = "the values only tell objects apart. If they are classes, list them in --classes"
        return Inference(objects, choices=[choice] * is_open)
    if options.binary:
        return Inference(_binary_scheme(blank, label_counts, options, declared))
    if options.task == "multilabel" and (bands := _colour_bands(blank, label_counts, declared)):
        choice = "red, green and blue are a class each. For colours, list those in --classes"
        return Inference(bands, choices=[choice])
    if declared is not None and _is_read_by_colour(declared, blank, label_counts, masks):
        blank = LabelScheme(names=(), labels=(), by_colour=True)
        label_counts = count_labels(masks, blank)
    if declared is not None and (not blank.by_colour or declared.has_colours):
        found = Inference(*_declared_scheme(blank, label_counts, options, declared))
    else:
        found = Inference(_found_scheme(blank, label_counts, options))
        if declared is not None:
            problem = "the masks hold colours, and this class list gives none"
            if options.classes is not None:
                remedy = "Add r,g,b or a hex colour to each row"
                raise UsageError(f"{declared.path}: {problem}. {remedy}.")
            found.warnings.append(_list_warning(declared, f"{problem}, so its names are not used"))
    if options.classes is None and blank.by_index:
        found.choices.append(
            "the palettes differ and their indices recur, so the indices are the classes. "
            "To read the colours, list those in --classes"
        )
    elif declared is None and blank.by_colour and any(each.palette for each in masks):
        other = ". To read the indices, list those in --classes" if are_palettes else ""
        found.choices.append(
            f"the colours recur under other indices, so they are the classes{other}"
        )
    return found


def _colour_bands(
    blank: LabelScheme, label_counts: LabelCounts, declared: ClassList | None
) -> LabelScheme | None:
    """Returns a class for each of red, green and blue, if each is on or off."""
    levels = {level for colour in label_counts.holders for level in unpack(colour)} - {0}
    if not blank.by_colour or len(levels) != 1 or (declared and declared.has_colours):
        return None
    names = [e.name for e in declared.entries if not e.is_background] if declared else []
    pure = [min(levels) << shift for shift in (16, 8, 0)]
    mixes = ((1, 2), (1, 3), (2, 3), (1, 2, 3))
    return dataclasses.replace(
        blank,
        names=(BACKGROUND, *(names if len(names) == 3 else ("red", "green", "blue"))),
        labels=(0, *pure),
        shared=tuple((sum(pure[n - 1] for n in mix), mix) for mix in mixes),
    )


def _given_ignored(blank: LabelScheme, options: LabelOptions) -> list[int]:
    return [] if options.ignore_label is None else [blank.encoding.label_for(options.ignore_label)]


def _binary_scheme(
    blank: LabelScheme,
    label_counts: LabelCounts,
    options: LabelOptions,
    declared: ClassList | None,
) -> LabelScheme:
    ignored = _given_ignored(blank, options)
    if 0 in ignored:
        raise UsageError("With --binary, 0 is the background. Ignore another value.")
    names: tuple[str, ...] = _TWO_NAMES
    if declared is not None:
        listed = tuple(entry.name for entry in declared.entries if not entry.is_void)
        if len(listed) == 2:
            names = listed
        elif options.classes is not None:
            raise UsageError(f"--binary has 2 classes, and {declared.path} lists {len(listed)}.")
    values = label_counts.holders.keys() - {0, *ignored}
    usual = WHITE if blank.by_colour else 1 if blank.palette or 255 in ignored else 255
    labels = (0, values.pop() if len(values) == 1 else usual)
    return dataclasses.replace(
        blank, names=names, labels=labels, ignored=tuple(ignored), channel=None, binary=True
    )


def _found_labels(
    blank: LabelScheme, label_counts: LabelCounts, ignored: list[int]
) -> tuple[list[int], list[int]]:
    """Returns the classes that the masks show, and the ignored labels."""
    classes = find_classes(label_counts, by_colour=blank.by_colour, ignored=set(ignored))
    if not ignored and not blank.by_colour:
        void = void_value(label_counts, classes)
        if void is not None:
            ignored = [void]
        elif 1 in classes and 254 not in classes:
            classes.discard(255)
    return sorted(classes - set(ignored)), ignored


def _found_scheme(
    blank: LabelScheme, label_counts: LabelCounts, options: LabelOptions
) -> LabelScheme:
    if not blank.by_colour:
        refuse_object_numbers(label_counts)
    labels, ignored = _found_labels(blank, label_counts, _given_ignored(blank, options))
    if len(labels) > (256 if blank.by_colour else MOST_CLASSES):
        raise UsageError(
            f"The masks hold {len(labels):,} different labels. Pass --binary if each is an object, "
            "or --classes if they are classes."
        )
    two = len(labels) == 2 and labels[0] == 0
    names = _TWO_NAMES if two else tuple(_default_name(label, blank) for label in labels)
    return dataclasses.replace(blank, names=names, labels=tuple(labels), ignored=tuple(ignored))


def _is_read_by_colour(
    declared: ClassList, blank: LabelScheme, label_counts: LabelCounts, masks: list[MaskSummary]
) -> bool:
    """Returns whether the declared colours are those in which grey or palette masks show."""
    if blank.by_colour or not declared.has_colours:
        return False
    if declared.has_values and blank.channel is None:
        values = {entry.value for entry in declared.entries}
        if all(each <= values | {255} and each != {0, 255} for each in label_counts.masks):
            return False
    colours = {entry.colour for entry in declared.entries} - {0}
    if blank.by_index:
        return sum(not colours.isdisjoint(shown_colours(each)) for each in masks) * 2 > len(masks)
    shown = blank.encoding.colour_of
    matching = sum(
        any(shown(value) in colours for value in each - {0}) for each in label_counts.masks
    )
    return matching * 2 > len(label_counts.masks)


def _declared_scheme(
    blank: LabelScheme, label_counts: LabelCounts, options: LabelOptions, declared: ClassList
) -> tuple[LabelScheme, list[Fault]]:
    ignored = _given_ignored(blank, options)
    labels = _declared_labels(blank, label_counts, declared, ignored)
    rows = dict(zip(labels, declared.entries, strict=True))
    if len(rows) < len(labels):
        raise UsageError(f"{declared.path} gives two classes the same value or colour.")
    if declared.only_present:
        rows = {label: entry for label, entry in rows.items() if label_counts.holders[label]}
    ignored += [label for label, entry in rows.items() if entry.is_void and label not in ignored]
    classes = {label: entry for label, entry in rows.items() if label not in ignored}
    if options.ignore_label is None and not blank.by_colour:
        void = void_value(label_counts, set(classes))
        ignored += [] if void is None or void in rows else [void]
    names = {label: entry.name for label, entry in classes.items()}
    total = max(len(label_counts.masks), label_counts.holders[0])
    added = sorted(
        label
        for label, count in label_counts.holders.items()
        if count * 2 > total and label not in rows and label not in ignored
        if label not in label_counts.thin or len(label_counts.thin) < 3
    )
    names |= {label: _default_name(label, blank) for label in added}
    order = list(names) if blank.by_colour else sorted(names)
    colours = {label: e.colour for label, e in classes.items() if e.colour is not None}
    scheme = dataclasses.replace(
        blank,
        names=tuple(names[label] for label in order),
        labels=tuple(order),
        ignored=tuple(ignored),
        shown_as=tuple(colours.get(label, -1) for label in order) if colours else (),
    )
    if options.task == "multilabel" and any(entry.covers for entry in classes.values()):
        holders = {
            label: [order.index(n) for n, e in classes.items() if label in e.covers and n != label]
            for label in order
        }
        shared = ((label, (*more, order.index(label))) for label, more in holders.items() if more)
        scheme = dataclasses.replace(scheme, shared=tuple(shared))
    if not added:
        return scheme, []
    listed = ", ".join(str(scheme.source_of(label)) for label in added)
    message = f"most masks hold {listed}, which the class list lacks; each becomes a class"
    return scheme, [_list_warning(declared, message)]


def _declared_labels(
    blank: LabelScheme, label_counts: LabelCounts, declared: ClassList, ignored: list[int]
) -> list[int]:
    """Returns the label of each row. Bare names count from 0, unless the masks plainly do not."""
    entries = declared.entries
    if blank.by_colour:
        return [entry.colour or 0 for entry in entries]
    if declared.has_values:
        return [entry.value or 0 for entry in entries]
    found, _ = _found_labels(blank, label_counts, ignored)
    if len(found) == len(entries):
        from_one = found == list(range(1, len(found) + 1))
        if from_one or all(value >= len(entries) for value in found[1:]):
            return found
    if len(entries) == 1 and len(found) == 2 and found[0] == 0:
        return found[1:]
    return list(range(len(entries)))


def _default_name(label: int, blank: LabelScheme) -> str:
    if blank.by_colour:
        return "#{:02x}{:02x}{:02x}".format(*unpack(label))
    return f"class {label}"


def _list_warning(declared: ClassList, message: str) -> Fault:
    path = os.path.abspath(declared.path)
    return Fault(
        code="undeclared_class", severity="warning", stage="check", path=path, message=message
    )
