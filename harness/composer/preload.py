"""Imported by a fork server after Composer, to do once what every rank's first Trainer would do."""

import sys

# It takes over a second, and Composer keeps the answer.
if survey := getattr(sys.modules.get("composer.utils.collect_env"), "get_cpu_model", None):
    survey()
