"""Selects the directory of a benchmark's runs, so that only runs of the same code and hardware are reused."""

import os
from pathlib import Path

from timing import describe_machine

from gs_addons.ops.backend import BACKEND_VARIABLE
from gs_addons.report.fingerprints import compute_fingerprint, hash_files

SOURCE_DIRECTORY = Path(__file__).parent


def build_cache_key(device, *settings):
    """Hash `settings` with the sources, the hardware, the library versions and the backend."""
    source_digest = hash_files(SOURCE_DIRECTORY, SOURCE_DIRECTORY.glob("*.py"))
    return compute_fingerprint(source_digest, describe_machine(device), os.environ.get(BACKEND_VARIABLE), settings)
