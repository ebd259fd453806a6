"""Decides for which shapes a step is traced.

As in Keras, the first trace is for the first batch's exact shapes, and a later one leaves open
the sizes that have varied. Graphs for different shapes round differently, so the same choice is
what makes the weights equal those of `Model.fit`, and those of a run that was never stopped.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfrobust.core.guards.causes import cause_of
from tfrobust.core.liveness import watch
from tfrobust.core.training.batches import common_spec, fits, spec_of, with_batch_size, with_shapes
from tfrobust.core.training.step.failure import StepFailed
from tfrobust.core.training.step.tracing import Program

_MOST_SHAPES_REMEMBERED = 1000
_SHAPE_ERRORS = (ValueError, TypeError, tf.errors.InvalidArgumentError)


class Programs:
    """The traces of one step.

    Args:
        trace: Traces the step for a spec.
        declared: The spec that the input declares.
        static: Whether every shape must have its own trace.
        single: Whether one trace must serve all batches. Tracing on one worker alone would put
            the workers' collectives out of step.
    """

    def __init__(
        self, trace: Callable[[Any], Program], declared: Any, *, static: bool, single: bool
    ) -> None:
        self._trace = trace
        self._declared = declared
        self._static = static
        self._single = single
        self._programs: list[Program] = []
        self._by_shapes: dict[Any, Program] = {}

    def traced_for(self, parts: list[Any]) -> Program | None:
        """Returns the first program that each replica's data fits, if there is one yet."""
        leaves = tf.nest.flatten(parts)
        key = tuple(
            leaf if leaf is None else (type(leaf), leaf.dtype, leaf.shape) for leaf in leaves
        )
        if (known := self._by_shapes.get(key)) is not None:
            return known
        for program in self._programs:
            if all(fits(program.spec, part) for part in parts):
                if len(self._by_shapes) < _MOST_SHAPES_REMEMBERED:
                    self._by_shapes[key] = program
                return program
        return None

    def for_batch(self, parts: list[Any]) -> Program:
        """Returns the program for each replica's data.

        An error in tracing is a bug, and is raised, unless the step can be traced for other
        batches. It is then this batch's fault.
        """
        if (program := self.traced_for(parts)) is not None:
            return program
        exact = functools.reduce(common_spec, map(spec_of, parts))
        if not self._programs:
            if self._single or not fits(self._declared, parts[0]):
                self._add(self._usual(exact))
                return self.for_batch(parts)
            return self._first(exact)
        if self._single:
            raise _odd_batch(exact, "a cluster needs batches of one kind")
        wider = None if self._static else common_spec(self._programs[-1].spec, exact)
        for spec in [exact] if wider is None else [wider, exact]:
            try:
                return self._add(spec)
            except _SHAPE_ERRORS as error:
                cause = cause_of(error)
        raise _odd_batch(exact, cause)

    def shapes(self) -> list[Any]:
        """Returns the shapes that have been traced, for `retrace`."""
        leaves = (tf.nest.flatten(program.spec) for program in self._programs)
        return [[each and each.shape.as_list() for each in specs] for specs in leaves]

    def retrace(self, traced: list[Any]) -> None:
        """Traces what an earlier process had traced."""
        count = len(tf.nest.flatten(self._declared))
        for shapes in traced[len(self._programs) :]:
            if len(shapes) == count:
                self._add(with_shapes(self._declared, shapes))

    def _first(self, exact: Any) -> Program:
        try:
            return self._add(exact)
        except _SHAPE_ERRORS as error:
            first = next(leaf for leaf in tf.nest.flatten(exact) if leaf is not None)
            usual = with_batch_size(
                self._usual(exact), first.shape[0] if first.shape.rank else None
            )
            if usual == exact or not self._traces(usual):
                raise
            raise _odd_batch(exact, cause_of(error)) from error

    def _traces(self, spec: Any) -> bool:
        try:
            self._programs.append(self._trace(spec))
        except _SHAPE_ERRORS:
            return False
        return True

    def _usual(self, exact: Any) -> Any:
        """Returns the declared spec, unless it is too vague to build layers from."""
        shapes = [leaf.shape for leaf in tf.nest.flatten(self._declared) if leaf is not None]
        vague = any(each.rank is None or (each.rank > 3 and each[-1] is None) for each in shapes)
        return with_batch_size(exact if vague else self._declared, None)

    def _add(self, spec: Any) -> Program:
        with watch.may_be_slow():
            self._programs.append(self._trace(spec))
        return self._programs[-1]


def _odd_batch(spec: Any, cause: str) -> StepFailed:
    leaves = (leaf for leaf in tf.nest.flatten(spec) if leaf is not None)
    shapes = ", ".join(f"{leaf.dtype.name} {tuple(leaf.shape)}" for leaf in leaves)
    message = f"a batch of {shapes} does not fit the model: {cause}"
    return StepFailed("step_error", message, is_of_whole_batch=True)
