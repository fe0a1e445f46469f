"""Ends a process when its parent dies, which after SIGKILL the parent cannot do itself."""

import os
import signal
import threading
from typing import Any, Callable


def terminate_after(wait: Callable[[], Any]) -> None:
    def wait_and_terminate() -> None:
        wait()
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=wait_and_terminate, daemon=True).start()
