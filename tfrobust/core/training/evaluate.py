"""`evaluate_robust` and `predict_robust`."""

from __future__ import annotations

import collections
import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import keras

from tfrobust.core.liveness import watch
from tfrobust.core.storage.excluded import Excluded
from tfrobust.core.training.adapters.arguments import either, require_keras_3
from tfrobust.core.training.adapters.epoch_iterator import EpochIterator
from tfrobust.core.training.distribute.replicas import Replicas
from tfrobust.core.training.evaluator import Evaluator
from tfrobust.core.training.run import batches_of
from tfrobust.core.training.sample_results import SampleResult, samples_of
from tfrobust.core.training.step.evaluation_step import KerasEvaluationStep
from tfrobust.core.training.step.logs import as_python
from tfrobust.faults import Fault, FaultLog, FaultPolicy, UsageError, counted

# Workers that divide a shuffled data set must all see it in one order.
_CLUSTER_SEED = 1


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """What `evaluate_robust` returns.

    Attributes:
        metrics: The compiled loss and metrics, and whatever `compute_metrics` returned.
        faults: What was left out, and why.
        samples: How many samples the scores are of.
        dropped: How many were left out. Where the rest of a file or a generator is lost, this is
            an estimate, and 1 at least.
    """

    metrics: dict[str, float]
    faults: list[Fault]
    samples: int
    dropped: int


class _ReadOnce(Iterator[SampleResult]):
    """A stream that refuses a second reading, which would find it empty and score nothing."""

    def __init__(self, samples: Iterator[SampleResult]) -> None:
        self._samples = samples
        self._has_ended = False

    def __iter__(self) -> _ReadOnce:
        if self._has_ended:
            raise UsageError("The samples can be read once. To keep them, use list(samples).")
        return self

    def __next__(self) -> SampleResult:
        sample = next(self._samples, None)
        if sample is None:
            self._has_ended = True
            raise StopIteration
        return sample


def evaluate_robust(
    model: keras.Model,
    dataset: Any = None,
    y: Any = None,
    *,
    compute_metrics: Callable[[Iterable[SampleResult]], Mapping[str, Any]] | None = None,
    policy: FaultPolicy | None = None,
    fault_log: FaultLog | str | os.PathLike[str] | None = None,
    exclude: Excluded = None,
    x: Any = None,
    batch_size: int | None = None,
    verbose: int | str = "auto",
    sample_weight: Any = None,
    steps: int | None = None,
    callbacks: Sequence[keras.callbacks.Callback] | None = None,
) -> Evaluation:
    """Scores a model as `Model.evaluate` does, without the samples that fail.

    ```python
    def exact_matches(samples):
        return {"exact": sum(s.outputs.argmax() == s.labels for s in samples)}

    result = evaluate_robust(model, dataset, compute_metrics=exact_matches)
    print(result.metrics, result.dropped)
    ```

    Args:
        model: A model. It need not be compiled if `compute_metrics` is given.
        dataset: Any input that `Model.evaluate` takes.
        y: The targets, for arrays.
        compute_metrics: Gets the samples as a stream of `SampleResult`, which can be read once,
            and returns a dict that is merged into the metrics.
        policy: The limits on faults.
        fault_log: A `FaultLog`, or the path of a JSON Lines file.
        exclude: A fault log, an audit, the file of either, or paths. Those samples are left out,
            and count toward no limit.
        x, batch_size, verbose, sample_weight, steps, callbacks: As for `Model.evaluate`.

    Raises:
        TooManyFaults: Past a limit of `policy`, or if no sample could be scored.
    """
    require_keras_3(model)
    has_own_step = type(model).test_step is not keras.Model.test_step
    scores = model.compiled and (compute_metrics is None or model.loss is not None or has_own_step)
    if not scores and compute_metrics is None:
        raise UsageError("There is nothing to score. Compile the model, or pass compute_metrics.")
    replicas = Replicas(model)
    accountant = replicas.cluster.accountant(policy, fault_log, exclude)
    data = either(dataset, x), y, sample_weight
    batches = batches_of(data, accountant.account("evaluation"), batch_size=batch_size, steps=steps)
    predicts = compute_metrics is not None
    seed = _CLUSTER_SEED if replicas.cluster.size > 1 else None
    with batches.opened(replicas.cluster, seed=seed, divide=not predicts), watch.watching():
        step = KerasEvaluationStep(replicas, batches.adapter, scores=scores, predicts=predicts)
        evaluator = Evaluator(step, batches, replicas.cluster)
        hooks = _hooks(model, callbacks, verbose if scores else 0, batches)
        hooks.on_test_begin()
        finished: list[dict[str, Any]] = []

        def stream() -> Iterator[SampleResult]:
            for batch, outputs in evaluator.run(hooks):
                yield from samples_of(batch, outputs) if predicts else ()
            finished.append(evaluator.finish())

        samples = stream()
        own = (
            {} if compute_metrics is None else as_python(dict(compute_metrics(_ReadOnce(samples))))
        )
        collections.deque(samples, maxlen=0)
        hooks.on_test_end(finished[0])
    if accountant.faults and replicas.cluster.is_chief:
        accountant.summarise(
            f"Scored {counted(evaluator.samples, 'sample')}, and dropped {evaluator.dropped:,}"
            f"{accountant.note_on_counts}."
        )
    return Evaluation(
        {**finished[0], **own}, accountant.faults, evaluator.samples, evaluator.dropped
    )


def predict_robust(
    model: keras.Model,
    dataset: Any = None,
    *,
    policy: FaultPolicy | None = None,
    fault_log: FaultLog | str | os.PathLike[str] | None = None,
    x: Any = None,
    batch_size: int | None = None,
    verbose: int | str = 0,
    steps: int | None = None,
) -> Iterator[SampleResult]:
    """Yields the model's outputs for each sample that survives, in order.

    ```python
    for sample in predict_robust(model, dataset, fault_log="faults.jsonl"):
        print(sample.key, sample.outputs.argmax())
    ```

    Args:
        model: A model, compiled or not.
        dataset: Any input that `Model.predict` takes. Labels in it are passed on.
        policy: The limits on faults.
        fault_log: A `FaultLog`, or the path of a JSON Lines file.
        x, batch_size, verbose, steps: As for `Model.predict`.

    Raises:
        TooManyFaults: Past a limit of `policy`, or if no sample could be predicted.
    """
    require_keras_3(model)
    replicas = Replicas(model)
    accountant = replicas.cluster.accountant(policy, fault_log)
    data = either(dataset, x), None, None
    batches = batches_of(data, accountant.account("evaluation"), batch_size=batch_size, steps=steps)

    def stream() -> Iterator[SampleResult]:
        with batches.opened(replicas.cluster, seed=None, divide=False):
            step = KerasEvaluationStep(replicas, batches.adapter, scores=False, predicts=True)
            evaluator = Evaluator(step, batches, replicas.cluster)
            hooks = _hooks(model, None, verbose, batches)
            hooks.on_test_begin()
            for batch, outputs in evaluator.run(hooks):
                yield from samples_of(batch, outputs)
            hooks.on_test_end()
            evaluator.finish(may_be_empty=not accountant.faults)

    return stream()


def _hooks(
    model: keras.Model, callbacks: Any, verbose: int | str, batches: EpochIterator
) -> keras.callbacks.CallbackList:
    settings = {"verbose": verbose, "epochs": 1, "steps": batches.length}
    return keras.callbacks.CallbackList(
        callbacks, add_progbar=verbose != 0, model=model, **settings
    )
