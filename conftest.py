"""Settings for this project's own tests."""

import os

from hypothesis import settings

pytest_plugins = ["pytester", "tests.support.subjects"]

settings.register_profile("quick", derandomize=True, deadline=None, database=None)
settings.register_profile("thorough", deadline=None, max_examples=5000)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))
