"""What is predicted. Each task has one file here, and one row in `TASKS`. None loads TensorFlow."""

from tfrobust.segmentation.data.labels.scheme import LabelScheme
from tfrobust.segmentation.scores.labels import Labels
from tfrobust.segmentation.tasks.multilabel import Multilabel
from tfrobust.segmentation.tasks.objects import Objects
from tfrobust.segmentation.tasks.semantic import Task

TASKS: dict[str, type[Task]] = {"semantic": Task, "multilabel": Multilabel, "objects": Objects}

__all__ = ["TASKS", "Labels", "Task", "task_of"]


def task_of(scheme: LabelScheme) -> Task:
    """Returns the task that a data set or a model has."""
    return TASKS[scheme.task](scheme)
