"""Tells an error that is only the result of another rank's end."""

import re
import traceback

# These are torch's and gloo's errors, which differ only in their words.
_FROM_A_BACKEND = re.compile(r"gloo|Gloo|Dist\w{1,20}Error|NCCL|nccl")
_BROKEN_CONNECTION = re.compile(
    r"Connection (closed|reset|refused|was likely closed)|Broken pipe|[Ss]ocket.{0,80} closed"
    r"|remote process exited|[Ff]ailed to recv|(Read|writev|recv) error|communicator was aborted"
)


def is_knock_on(error: BaseException) -> bool:
    """Whether this is what torch raises when a peer has gone."""
    seen: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in seen:
        seen.append(cause)
        cause = cause.__cause__ or cause.__context__
    # An error raised before the connection broke, with a collective in its `finally`, is the cause.
    words = "".join(traceback.format_exception_only(seen[-1]))
    return bool(_FROM_A_BACKEND.search(words) and _BROKEN_CONNECTION.search(words))
