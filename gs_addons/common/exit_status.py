"""Sets a script's exit status without ending it early."""

import dis
import sys
import traceback
from types import FrameType
from typing import Any, List


def set_exit_status(status: int) -> None:
    """Exit with `status` once the calling script has run to its end, so that it still saves and evaluates its model.

    An `atexit` handler cannot change the status. The script's own error or nonzero status takes precedence.
    """
    exceptions: List[Any] = [None]
    previous_trace = sys.gettrace()

    def trace_script(frame: FrameType, event: str, argument: Any) -> Any:
        if event == "exception":
            exceptions[0] = argument[1]
        elif event == "return":
            sys.settrace(previous_trace)
            has_returned = dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")
            if has_returned or (isinstance(exceptions[0], SystemExit) and not exceptions[0].code):
                raise SystemExit(status)
        return trace_script

    for frame, _ in traceback.walk_stack(sys._getframe()):
        if (frame.f_code.co_name, frame.f_globals.get("__name__")) == ("<module>", "__main__"):
            frame.f_trace = trace_script
            sys.settrace(previous_trace or (lambda *_: None))  # a frame's trace function needs a global one
            return
