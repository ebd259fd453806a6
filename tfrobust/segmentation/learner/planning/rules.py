"""The rules of the plan. They see numbers about the data, the machine and the budget, and no name.

docs/reference/plan.md lists them, and docs/benchmarks.md the trials that they come from.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from tfrobust.faults import counted
from tfrobust.segmentation.data.geometry import Size
from tfrobust.segmentation.data.images.resizing import resized_size
from tfrobust.segmentation.learner.config import DEFAULT_EPOCHS, LearnerConfig
from tfrobust.segmentation.learner.planning.facts import ClassFacts, DataFacts
from tfrobust.segmentation.learner.planning.machine import Machine
from tfrobust.segmentation.learner.planning.plan import FOUNDATION, Choice, Plan

_ENCODER = "resnet18"
_SMALL_IMAGE = 96  # Below this side, a pretrained encoder's strides leave too little.
_FINE = 12  # Structures narrower than this need detail more than context.
_BROAD = 24  # Nothing is shrunk to less than this width.
_WORKING_SIDE = 192
_AMPLE_OPERATIONS = 1e15  # About an hour on four cores, or seconds on a GPU.
_STEPS = 1500  # Larger steps are worth less than more steps, until there are this many.
_LEAST_BATCH = 4
_FEW_SAMPLES = 200
_MANY_CLASSES = 6
_OFF_CENTRE = 0.1
_WORTHWHILE_GAIN = 1.25

# The foundation encoder gives one token for each square of this side.
_TOKEN, _USUAL_TOKENS, _TOKENS_AT_ONCE = 16, 884, 48**2
_ENCODER_SLOWNESS = 1.5  # Attention is slower than the convolution that measures the machine.
_FEATURE_SHARE = 0.45  # Of the budget.
_MOST_ZOOM, _LEAST_AREA, _LARGEST_PHOTOGRAPH = 1.5, 256**2, 2048
_FOUNDATION_CROP, _FOUNDATION_RATE = 160, 0.004


@dataclasses.dataclass(frozen=True)
class _Network:
    """A model that the plan may choose.

    Attributes:
        cost: The time that training on a pixel takes, in operations at the machine's speed.
        crops: The least and the greatest side of a crop.
    """

    model: str
    filters: int
    depth: int
    encoder: str | None = None
    frozen_levels: int = 0
    _: dataclasses.KW_ONLY
    cost: float
    crops: tuple[int, int]
    rate: float


# Each pair is a network with a pretrained encoder, and its stand-in where there are no weights.
_LIGHT = (
    _Network("light_unet", 16, 4, _ENCODER, 2, cost=3e5, crops=(128, 256), rate=0.004),
    _Network("light_unet", 16, 4, cost=1.2e5, crops=(128, 256), rate=0.004),
)
_SHALLOW = (
    _Network("light_unet", 16, 3, _ENCODER, cost=3e5, crops=(64, 128), rate=0.004),
    _Network("light_unet", 32, 3, cost=3e5, crops=(64, 128), rate=0.004),
)
_FULL = (
    _Network("unet", 16, 5, _ENCODER, cost=1.2e6, crops=(256, 384), rate=0.001),
    _Network("unet", 32, 4, cost=2.4e6, crops=(256, 384), rate=0.002),
)
_SMALL = _Network("unet", 16, 3, cost=7e5, crops=(96, 128), rate=0.004)

_BYTES_FOR_A_PIXEL, _BYTES_FOR_A_LOGIT = 8000, 40  # Twice what the largest network needs.


def plan(
    data: DataFacts,
    machine: Machine,
    given: LearnerConfig,
    why_no_weights: Callable[[str], str | None],
) -> Plan:
    """Returns the plan. Each rule works from what `given` sets, and from the rules before it.

    `why_no_weights` fetches an encoder's weights, or says why there are none.
    """
    operations, is_ample = budget_of(machine, given)
    is_suited = _suits_foundation(data, given, operations, is_ample=is_ample)
    if given.encoder == FOUNDATION or (is_suited and not why_no_weights(FOUNDATION)):
        return _foundation_plan(data, machine, given, operations)
    resolution = _resolution(data, given, is_ample=is_ample)
    size = _value(given, resolution, "resize") or data.size
    size = resized_size(data.size, size, given.resize and given.resize_from)
    zoom = math.sqrt(math.prod(size) / math.prod(data.size))
    network, model, encoder = _network(data, size, zoom, why_no_weights, is_ample=is_ample)
    pixels = (given.epochs or DEFAULT_EPOCHS) * data.pixels * zoom**2
    if operations is not None:
        pixels = operations / network.cost
    thinnest = _thinnest(data)
    width = thinnest.width * zoom if thinnest else 0
    crop = _crop(network, size, width, pixels / _STEPS, given, machine)
    batch = _batch(data, machine, _value(given, crop, "crop_size"), pixels)
    choices = [model, encoder, resolution, crop, batch, augmentation := _augmentation(data)]
    choices += [*_loss(data), *_rate(network.rate, given), *_prediction(given, augmentation)]
    return Plan(basis_of(data, machine, given), (*choices, *_precision(machine)))


def budget_of(machine: Machine, given: LearnerConfig) -> tuple[float | None, bool]:
    """Returns the operations that `minutes` allow, if those are set, and whether that is ample."""
    if not (given.minutes and machine.speed):
        return None, machine.is_accelerated
    operations = given.minutes * 60 * machine.speed * machine.replicas
    operations *= math.sqrt(max(machine.bfloat16_gain, 1))  # A step is more than convolutions.
    return operations, operations >= _AMPLE_OPERATIONS


def _encoder_operations(size: Size) -> float:
    """Returns the time of the foundation encoder for one image, in operations of convolution."""
    tokens = math.prod(-(-side // _TOKEN) for side in size)
    return _ENCODER_SLOWNESS * tokens * (4.3e7 + 1.8e4 * min(tokens, _TOKENS_AT_ONCE))


def _foundation_size(data: DataFacts, operations: float | None) -> Size:
    """Returns the largest size, up to the usual, at which all features can be afforded."""
    zoom = math.sqrt(_USUAL_TOKENS * _TOKEN**2 / math.prod(data.size))
    while True:
        height, width = (
            max(round(side * min(zoom, _MOST_ZOOM) / _TOKEN), 1) * _TOKEN for side in data.size
        )
        cost = (data.samples + data.held_out) * _encoder_operations((height, width))
        if (
            operations is None
            or cost <= _FEATURE_SHARE * operations
            or max(height, width) <= _TOKEN
        ):
            return height, width
        zoom *= 0.97


def _suits_foundation(
    data: DataFacts, given: LearnerConfig, operations: float | None, *, is_ample: bool
) -> bool:
    """It wins on photographs of things that are broad at the size that the budget allows."""
    geometric = {"resize", "crop_size", "scale", "rotation"} & given.model_fields_set
    if operations is None or is_ample or geometric or data.bands != 3 or not data.is_one_size:
        return False
    size = _foundation_size(data, operations)
    zoom = math.sqrt(math.prod(size) / math.prod(data.size))
    widths = sorted(each.width * zoom for each in _foreground(data))
    is_broad = bool(widths) and widths[len(widths) // 2] >= _TOKEN / 2
    is_whole = max(data.size) <= _LARGEST_PHOTOGRAPH and not data.has_objects
    return (
        is_broad and is_whole and min(data.size) >= _SMALL_IMAGE and math.prod(size) >= _LEAST_AREA
    )


def _foundation_plan(
    data: DataFacts, machine: Machine, given: LearnerConfig, operations: float | None
) -> Plan:
    size, is_kept = _foundation_size(data, operations), max(data.size) > _LARGEST_PHOTOGRAPH
    resolution = Choice(
        "resolution", {"resize": size, "resize_from": data.size}, "what the encoder can afford"
    )
    if is_kept or "resize" in given.model_fields_set:
        resolution = Choice("resolution", {"resize": None}, "the images are scenes")
        size = given.resize or data.size
    cost = f"{_encoder_operations(size) / _ENCODER_SLOWNESS / 1e9:,.0f} GFLOP"
    if machine.speed:
        cost = f"about {_encoder_operations(size) / machine.speed:.1g} s"
    side = min(_FOUNDATION_CROP, *(max(each // _TOKEN, 1) * _TOKEN for each in size))
    augmentation = _augmentation(data)
    choices = [
        Choice(
            "model", {"model": "light_unet", "filters": 16, "depth": 4}, "only its decoder learns"
        ),
        Choice(
            "encoder",
            {"encoder": FOUNDATION, "frozen_levels": 0},
            f"its features are computed once. Predicting an image will take {cost}",
        ),
        resolution,
        Choice("crop", {"crop_size": (side, side)}, "each feature has seen the whole image"),
        Choice("batch", {"batch_size": 8 * machine.replicas}, "what suits this decoder"),
        dataclasses.replace(augmentation, settings={**augmentation.settings, "scale": (1.0, 1.0)}),
        *_loss(data, balance=0.2),
        *_rate(_FOUNDATION_RATE, given),
    ]
    return Plan(basis_of(data, machine, given), tuple(choices))


def basis_of(data: DataFacts, machine: Machine, given: LearnerConfig) -> str:
    """Returns what a plan rests on, in words."""
    budget = counted(given.epochs or DEFAULT_EPOCHS, "epoch")
    device = counted(machine.replicas, "accelerator") if machine.is_accelerated else "the CPU"
    budget = counted(given.steps, "step") if given.steps else budget
    if given.minutes and machine.speed:
        budget, device = (
            f"{given.minutes:g} min",
            f"{device}, at {machine.speed / 1e9:,.0f} GFLOP/s",
        )
    samples = f"{counted(data.samples, 'sample')} of about {data.size[0]}x{data.size[1]}"
    return f"for {samples} with {counted(data.bands, 'band')}, in {budget} on {device}"


def _resolution(data: DataFacts, given: LearnerConfig, *, is_ample: bool) -> Choice:
    """Shrinks large images of broad structures, so that a crop sees more of them."""
    thinnest = _thinnest(data)
    side = _WORKING_SIDE * (2 if is_ample else 1)
    zoom = max(side / min(data.size), _BROAD / (thinnest.width if thinnest else 1))
    if min(data.size) < 1.5 * side:
        return Choice("resolution", {"resize": None}, "the images are not large")
    if "crop_size" in given.model_fields_set:
        return Choice("resolution", {"resize": None}, "your crop is of the images' own pixels")
    if not data.is_one_size:
        return Choice("resolution", {"resize": None}, "the images differ widely in size")
    if zoom > 1 / 1.5:
        return Choice("resolution", {"resize": None}, _width_of(thinnest, 1))
    size = tuple(max(round(each * zoom / 16), 1) * 16 for each in data.size)
    scale = {} if "resize" in given.model_fields_set else {"resize_from": data.size}
    reason = f"even then, {_width_of(thinnest, zoom)}"
    return Choice("resolution", {"resize": size, **scale}, reason)


def _network(
    data: DataFacts,
    size: Size,
    zoom: float,
    why_no_weights: Callable[[str], str | None],
    *,
    is_ample: bool,
) -> tuple[_Network, Choice, Choice]:
    if min(size) < _SMALL_IMAGE:
        network, reason, source = _SMALL, "the images are small", "they are too small for one"
    else:
        pair, reason = _LIGHT, "a light model makes the most of a short budget"
        if is_ample:
            pair, reason = _FULL, "the budget allows a large model"
        elif all(each.width * zoom < _FINE for each in _foreground(data)):
            pair, reason = _SHALLOW, "every structure is fine, so detail matters more than context"
        missing = why_no_weights(_ENCODER)
        network, source = pair[bool(missing)], missing or "pretrained on ImageNet"
        if network.frozen_levels and data.bands not in (1, 3):
            network = dataclasses.replace(network, frozen_levels=0, cost=network.cost * 1.5)
            source += f", and all of it must adapt to {data.bands} bands"
    model = {"model": network.model, "filters": network.filters, "depth": network.depth}
    encoder = {"encoder": network.encoder, "frozen_levels": network.frozen_levels}
    return network, Choice("model", model, reason), Choice("encoder", encoder, source)


def _crop(
    network: _Network,
    size: Size,
    width: float,
    step_pixels: float,
    given: LearnerConfig,
    machine: Machine,
) -> Choice:
    """Takes the largest crop of which a small batch still leaves enough steps.

    A crop is not so small that a structure of `width` fills it.
    """
    least, greatest = network.crops
    samples = _LEAST_BATCH * machine.replicas
    if "batch_size" in given.model_fields_set:
        samples = given.batch_size
    wanted = max(math.sqrt(step_pixels / samples), min(4 * width, _WORKING_SIDE))
    side = min(max(round(wanted / 32) * 32, least), greatest)
    crop = tuple(min(side, max(length // 8 * 8, 16)) for length in size)
    reason = "about the whole image" if side >= max(size) else "as much as the budget affords"
    return Choice("crop", {"crop_size": crop}, reason)


def _batch(data: DataFacts, machine: Machine, crop: Size | None, pixels: float) -> Choice:
    area = math.prod(crop or data.size) * machine.replicas
    fitting = machine.memory / (_BYTES_FOR_A_PIXEL + _BYTES_FOR_A_LOGIT * len(data.classes))
    fitting /= math.prod(crop or data.size)
    least, greatest = (8, 32) if machine.is_accelerated else (_LEAST_BATCH, 16)
    wanted = min(max(round(pixels / _STEPS / area), least), greatest)
    each = max(min(wanted, int(fitting)), 1)
    reason = "as many as leave enough steps"
    if each < wanted:
        reason = f"as many as fit in {machine.memory / 2**30:.0f} GiB"
    return Choice("batch", {"batch_size": each * machine.replicas}, reason)


def _augmentation(data: DataFacts) -> Choice:
    """Mirrors an axis unless the classes tell its ends apart."""
    has_sides = _has_mirror_twins(data)
    is_upright = any(abs(each.offset[0]) > _OFF_CENTRE for each in data.classes)
    turns = not (is_upright or has_sides) and data.samples < _FEW_SAMPLES
    settings = {"flip_horizontal": not has_sides, "flip_vertical": turns}
    reason = "the samples are many"
    if has_sides:
        reason = "two classes differ by their side"
    elif is_upright:
        reason = "the classes lie at different heights"
    elif turns:
        reason = "the samples are few, and no class has a side or a height"
    return Choice("augmentation", settings, reason)


def _has_mirror_twins(data: DataFacts) -> bool:
    """Returns whether two classes are alike but for their side, as the lungs are."""
    return any(
        left.offset[1] < -_OFF_CENTRE / 2
        and right.offset[1] > _OFF_CENTRE / 2
        and abs(left.offset[0] - right.offset[0]) < _OFF_CENTRE
        and min(left.presence, right.presence) > 0.5
        and 0.5 < left.share / right.share < 2
        and 0.5 < left.width / right.width < 2
        for left in _foreground(data)
        for right in _foreground(data)
    )


def _loss(data: DataFacts, balance: float = 0.35) -> list[Choice]:
    """Dice is a mean over the classes, so among many it must weigh more to save a rare one."""
    if len(data.classes) < _MANY_CLASSES:
        return []
    settings = {"loss": "cross_entropy+3*dice", "class_balance": balance}
    return [Choice("loss", settings, f"among {len(data.classes)} classes, rare ones get lost")]


def _prediction(given: LearnerConfig, augmentation: Choice) -> list[Choice]:
    if not _value(given, augmentation, "flip_horizontal"):
        return []
    return [Choice("prediction", {"average_flips": True}, "a mirror image is as good a view")]


def _rate(rate: float, given: LearnerConfig) -> list[Choice]:
    if given.optimizer != "adamw":
        return []
    return [Choice("rate", {"learning_rate": rate}, "what suits this model under AdamW")]


def _precision(machine: Machine) -> list[Choice]:
    if machine.bfloat16_gain < _WORTHWHILE_GAIN:
        return []
    reason = f"this processor convolves {machine.bfloat16_gain:.1f} times as fast in it"
    return [Choice("precision", {"precision": "bfloat16"}, reason)]


def _foreground(data: DataFacts) -> list[ClassFacts]:
    """Returns every class but the commonest."""
    return sorted(data.classes, key=lambda each: each.share)[:-1] or list(data.classes)


def _thinnest(data: DataFacts) -> ClassFacts | None:
    return min(data.classes, key=lambda each: each.width, default=None)


def _width_of(thinnest: ClassFacts | None, zoom: float) -> str:
    if thinnest is None:
        return "no mask could be measured"
    return f"{thinnest.name} is about {counted(max(round(thinnest.width * zoom), 1), 'pixel')} wide"


def _value(given: LearnerConfig, choice: Choice, key: str) -> Any:
    return getattr(given, key) if key in given.model_fields_set else choice.settings[key]
