"""For commands that make several runs, and have their own account of them to give."""

import io
import sys


class Quiet(io.StringIO):
    """Hides a launcher's output, except warnings, waits for nodes, Ctrl-C and the lines that `also` begins.

    Each is shown once.
    """

    def __init__(self, also: tuple[str, ...] = ()) -> None:
        super().__init__()
        self._stream = sys.stderr
        self._shown = ("warning: ", "waiting ", "Ctrl-C", *also)
        self._seen: set[str] = set()

    def write(self, text: str) -> int:
        if text.startswith(self._shown) and text not in self._seen:
            self._seen.add(text)
            print(text, end="", file=self._stream, flush=True)
        return len(text)
