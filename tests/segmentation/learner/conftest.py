from tests.segmentation.learner.runs import trained  # noqa: F401
