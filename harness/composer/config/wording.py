"""Small pieces shared by the messages."""

from harness._util.wording import brief

KeyPath = tuple[str, ...]


PATCH_FIX = (
    "Launch with `composer -m harness.composer train.py CONFIG`, "
    "or call harness.composer.patch() before making the Trainer."
)


def dotted(path: KeyPath) -> str:
    """A place in a config, as an override would name it."""
    words = (key if isinstance(key, str) else brief(key) for key in path)
    return ".".join(word if word.isprintable() and len(word) < 80 else brief(word) for word in words)
