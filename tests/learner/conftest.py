from tests.learner.runs import trained  # noqa: F401
