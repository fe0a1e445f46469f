"""The package's logger. It prints to stderr unless the root logger has a handler."""

import logging
import sys

from tqdm import tqdm


class _DefaultHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers:
            # Trainers replace stdout and draw a progress bar; tqdm.write on stderr interferes with neither.
            tqdm.write(f"gs_addons: {record.getMessage()}", file=sys.stderr)


logger = logging.getLogger("gs_addons")
logger.setLevel(logging.INFO)
logger.addHandler(_DefaultHandler())
