"""Says on standard error what is going on, once the caller has waited for a while."""

import sys
import threading

PATIENCE = 5.0  # Seconds.


class Progress:
    def __init__(self) -> None:
        self._stage, self._is_shown = "", False
        self._timer = threading.Timer(PATIENCE, self._show)

    def __enter__(self) -> "Progress":
        self._timer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._timer.cancel()
        self._timer.join()

    def begin(self, stage: str) -> None:
        self._stage = stage
        if self._is_shown:
            self._show()

    def _show(self) -> None:
        self._is_shown = True
        print(f"fused_conv_bn.compare: {self._stage} ...", file=sys.stderr, flush=True)
