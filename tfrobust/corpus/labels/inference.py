"""Decides the label scheme, once, from the summaries of all masks and the user's options."""

from __future__ import annotations

import dataclasses
import os

from tfrobust.corpus.labels.census import (
    Census,
    counts_objects,
    find_classes,
    take_census,
    void_value,
)
from tfrobust.corpus.labels.class_list import ClassList
from tfrobust.corpus.labels.colours import GREY, WHITE, unpack
from tfrobust.corpus.labels.encoding import infer_encoding
from tfrobust.corpus.labels.masks import MaskSummary
from tfrobust.corpus.labels.scheme import LabelScheme
from tfrobust.corpus.options import LabelOptions
from tfrobust.faults import Fault, UsageError

_TWO_NAMES = ("background", "foreground")
_MOST_CLASSES = 4096


def infer_scheme(
    masks: list[MaskSummary], options: LabelOptions, declared: ClassList | None
) -> tuple[LabelScheme, list[Fault]]:
    """Returns the scheme, and the warnings about a class list that does not fit the masks."""
    encoding = infer_encoding(masks)
    census = take_census(masks, encoding)
    if options.binary:
        return _binary_scheme(encoding, census, options, declared), []
    warnings = []
    if declared is not None:
        if _is_read_by_colour(declared, encoding, census):
            encoding = LabelScheme(names=(), labels=(), by_colour=True)
            census = take_census(masks, encoding)
        if not encoding.by_colour or declared.has_colours:
            return _declared_scheme(encoding, census, options, declared)
        problem = "the masks hold colours, and this class list gives none"
        if options.classes is not None:
            raise UsageError(f"{declared.path}: {problem}. Add r,g,b or a hex colour to each row.")
        warnings.append(_list_warning(declared, f"{problem}, so its names are not used"))
    return _found_scheme(encoding, census, options), warnings


def _given_ignored(encoding: LabelScheme, options: LabelOptions) -> list[int]:
    if options.ignore_label is None:
        return []
    if encoding.by_colour and not 0 <= options.ignore_label <= 255:
        raise UsageError("The masks hold colours. To ignore one, name it void in --classes.")
    return [options.ignore_label * (GREY if encoding.by_colour else 1)]


def _binary_scheme(
    encoding: LabelScheme, census: Census, options: LabelOptions, declared: ClassList | None
) -> LabelScheme:
    ignored = _given_ignored(encoding, options)
    if 0 in ignored:
        raise UsageError("With --binary, 0 is the background. Ignore another value.")
    names: tuple[str, ...] = _TWO_NAMES
    if declared is not None:
        listed = tuple(entry.name for entry in declared.entries if not entry.is_void)
        if len(listed) == 2:
            names = listed
        elif options.classes is not None:
            raise UsageError(f"--binary has 2 classes, and {declared.path} lists {len(listed)}.")
    values = census.holders.keys() - {0, *ignored}
    usual = WHITE if encoding.by_colour else 1 if encoding.palette or 255 in ignored else 255
    labels = (0, values.pop() if len(values) == 1 else usual)
    return dataclasses.replace(
        encoding, names=names, labels=labels, ignored=tuple(ignored), channel=None, binary=True
    )


def _found_labels(
    encoding: LabelScheme, census: Census, ignored: list[int]
) -> tuple[list[int], list[int]]:
    """Returns the classes that the masks show, and the ignored labels."""
    classes = find_classes(census, by_colour=encoding.by_colour, ignored=set(ignored))
    if not ignored and not encoding.by_colour:
        void = void_value(census, classes)
        if void is not None:
            ignored = [void]
        elif 1 in classes and 254 not in classes:
            classes.discard(255)
    return sorted(classes - set(ignored)), ignored


def _found_scheme(encoding: LabelScheme, census: Census, options: LabelOptions) -> LabelScheme:
    objects = None if encoding.by_colour else counts_objects(census)
    if objects is not None:
        raise UsageError(
            f"The masks seem to number each object: the values run from 1 to n, and n goes from "
            f"{objects[0]} to {objects[1]}. Pass --binary to make every object foreground, "
            "or --classes if the values are classes."
        )
    labels, ignored = _found_labels(encoding, census, _given_ignored(encoding, options))
    if len(labels) > (256 if encoding.by_colour else _MOST_CLASSES):
        raise UsageError(
            f"The masks hold {len(labels):,} different labels. Pass --binary if each is an object, "
            "or --classes if they are classes."
        )
    two = len(labels) == 2 and labels[0] == 0
    names = _TWO_NAMES if two else tuple(_default_name(label, encoding) for label in labels)
    return dataclasses.replace(encoding, names=names, labels=tuple(labels), ignored=tuple(ignored))


def _is_read_by_colour(declared: ClassList, encoding: LabelScheme, census: Census) -> bool:
    """Returns whether the declared colours are those in which grey or palette masks show."""
    if encoding.by_colour or not declared.has_colours:
        return False
    if declared.has_values and encoding.channel is None:
        values = {entry.value for entry in declared.entries}
        if all(each <= values | {255} and each != {0, 255} for each in census.masks):
            return False

    def shown(value: int) -> int:
        if encoding.channel is not None:
            return value << 8 * (2 - encoding.channel)
        return encoding.palette[value] if 0 <= value < len(encoding.palette) else value * GREY

    colours = {entry.colour for entry in declared.entries} - {0}
    matching = sum(any(shown(value) in colours for value in each - {0}) for each in census.masks)
    return matching * 2 > len(census.masks)


def _declared_scheme(
    encoding: LabelScheme, census: Census, options: LabelOptions, declared: ClassList
) -> tuple[LabelScheme, list[Fault]]:
    ignored = _given_ignored(encoding, options)
    labels = _declared_labels(encoding, census, declared, ignored)
    rows = dict(zip(labels, declared.entries, strict=True))
    if len(rows) < len(labels):
        raise UsageError(f"{declared.path} gives two classes the same value or colour.")
    ignored += [label for label, entry in rows.items() if entry.is_void and label not in ignored]
    classes = {label: entry for label, entry in rows.items() if label not in ignored}
    if options.ignore_label is None and not encoding.by_colour:
        void = void_value(census, set(classes))
        ignored += [] if void is None or void in rows else [void]
    names = {label: entry.name for label, entry in classes.items()}
    total = max(len(census.masks), census.holders[0])
    added = sorted(
        label
        for label, count in census.holders.items()
        if count * 2 > total and label not in rows and label not in ignored
        if label not in census.thin or len(census.thin) < 3
    )
    names |= {label: _default_name(label, encoding) for label in added}
    order = list(names) if encoding.by_colour else sorted(names)
    colours = {label: e.colour for label, e in classes.items() if e.colour is not None}
    scheme = dataclasses.replace(
        encoding,
        names=tuple(names[label] for label in order),
        labels=tuple(order),
        ignored=tuple(ignored),
        shown_as=tuple(colours.get(label, -1) for label in order) if colours else (),
    )
    if not added:
        return scheme, []
    listed = ", ".join(str(scheme.source_of(label)) for label in added)
    message = f"most masks hold {listed}, which the class list lacks; each becomes a class"
    return scheme, [_list_warning(declared, message)]


def _declared_labels(
    encoding: LabelScheme, census: Census, declared: ClassList, ignored: list[int]
) -> list[int]:
    """Returns the label of each row. Bare names count from 0, unless the masks plainly do not."""
    entries = declared.entries
    if encoding.by_colour:
        return [entry.colour or 0 for entry in entries]
    if declared.has_values:
        return [entry.value or 0 for entry in entries]
    found, _ = _found_labels(encoding, census, ignored)
    if len(found) == len(entries):
        from_one = found == list(range(1, len(found) + 1))
        if from_one or all(value >= len(entries) for value in found[1:]):
            return found
    if len(entries) == 1 and len(found) == 2 and found[0] == 0:
        return found[1:]
    return list(range(len(entries)))


def _default_name(label: int, encoding: LabelScheme) -> str:
    if encoding.by_colour:
        return "#{:02x}{:02x}{:02x}".format(*unpack(label))
    return f"class {label}"


def _list_warning(declared: ClassList, message: str) -> Fault:
    path = os.path.abspath(declared.path)
    return Fault(
        code="undeclared_class", severity="warning", stage="check", path=path, message=message
    )
