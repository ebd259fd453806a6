"""The scheme of masks that are drawn from annotations, whose classes have names."""

from __future__ import annotations

from tfrobust.faults import UsageError
from tfrobust.segmentation.data.labels.class_list import BACKGROUND, ClassList, Entry
from tfrobust.segmentation.data.labels.scheme import LabelScheme
from tfrobust.segmentation.data.options import LabelOptions


def drawn_scheme(
    drawn: ClassList,
    options: LabelOptions,
    given: ClassList | None,
    *,
    first_is_background: bool = False,
) -> LabelScheme:
    """Returns the background, then the annotations' classes, in the order of a `given` list."""
    if isinstance(options.ignore_label, str):
        raise UsageError("Annotations have no colours. To ignore a class, give its id.")
    listed = _renamed(drawn, given) if given else {each.name: each for each in drawn.entries}
    ids = {each.name: each.value for each in drawn.entries if each.value is not None}
    names, keys = [BACKGROUND], list[int | str]([BACKGROUND])
    aliases = []
    for name, entry in listed.items():
        if entry.is_void or (name in ids and ids[name] == options.ignore_label):
            aliases.append((name, -1))
        elif entry.is_background or (first_is_background and name == drawn.entries[0].name):
            aliases.append((name, 0))
        elif not options.binary:
            if name != entry.name:
                aliases.append((name, len(names)))
            names.append(entry.name)
            keys.append(ids.get(name, name))
    if options.binary:
        names.append("foreground")
        keys.append("foreground")
    return LabelScheme(
        names=tuple(names),
        labels=tuple(range(len(names))),
        keys=tuple(keys),
        aliases=tuple(aliases),
        binary=options.binary,
    )


def _renamed(drawn: ClassList, given: ClassList) -> dict[str, Entry]:
    """Returns the rows of `given` by their names in the annotations: the same, or else by id."""
    unnamed = {each.name: each for each in drawn.entries if each.is_void or each.is_background}
    rows = {each.name: each for each in given.entries}
    if any(each.name in rows for each in drawn.entries if each.name not in unnamed):
        return unnamed | rows
    names = {each.value: each.name for each in drawn.entries if each.value is not None}
    by_id = {n if row.value is None else row.value: row for n, row in enumerate(given.entries)}
    if not names or not names.keys() <= by_id.keys():
        some = ", ".join(repr(each.name) for each in drawn.entries[:3])
        raise UsageError(f"{given.path} lists none of the annotations' classes, such as {some}.")
    return {names.get(value, row.name): row for value, row in by_id.items()}
