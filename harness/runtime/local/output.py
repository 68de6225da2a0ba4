"""Passes a rank's output on, line by line, under its name."""

import codecs
import re
import sys

_LONGEST_LINE = 1 << 16
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)")  # progress bars end theirs with a carriage return


class Labeller:
    def __init__(self, rank: int, stream: str) -> None:
        self._label, self._stream = f"[rank {rank}] ", stream
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._unfinished = ""

    def write(self, data: bytes) -> None:
        text = self._unfinished + self._decoder.decode(data)
        end = max(text.rfind("\n"), text.rfind("\r", 0, -1)) + 1
        self._unfinished = text[end:]
        self._emit(_LINE.findall(text, 0, end))
        if len(self._unfinished) > _LONGEST_LINE:
            self.flush()

    def flush(self) -> None:
        if self._unfinished:
            self._emit([f"{self._unfinished}\n"])
            self._unfinished = ""

    def _emit(self, lines: list[str]) -> None:
        if lines:
            stream = getattr(sys, self._stream)  # looked up now, because pytest swaps it
            text, encoding = self._label + self._label.join(lines), stream.encoding or "utf-8"
            stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
            stream.flush()
