"""Settings for this project's own tests."""

import os
from pathlib import Path

from hypothesis import settings

# One seed needs only one fork server, which halves the start-up of each inner session.
os.environ.setdefault("PYTHONHASHSEED", "0")
# pytester moves HOME, where the compiled parts would be built again.
os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))

pytest_plugins = ["pytester", "tests.support.subjects", "tests.support.hardware"]

settings.register_profile("quick", derandomize=True, deadline=None, database=None)
settings.register_profile("thorough", deadline=None, max_examples=5000)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))
