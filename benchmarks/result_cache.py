"""Selects the directory of a benchmark's runs, so that only runs of the same code and hardware are reused."""

import hashlib
import os
from pathlib import Path

from timing import describe_machine

import gs_addons
from gs_addons import kernels, patches
from gs_addons.ops.backend import BACKEND_VARIABLE
from gs_addons.report.fingerprints import hash_files

# In a checkout, kernels/ and patches/ are outside the package directory.
SOURCE_DIRECTORIES = [Path(package.__file__).parent for package in (gs_addons, kernels, patches)]
SOURCE_DIRECTORIES.append(Path(__file__).parent)
SOURCE_SUFFIXES = ".py", ".cu", ".cuh", ".ptx"


def build_cache_key(device, *settings):
    """Hash `settings` with the sources, the hardware, the library versions and the backend."""
    source_digests = [
        hash_files(directory, (path for path in directory.rglob("*") if path.suffix in SOURCE_SUFFIXES))
        for directory in SOURCE_DIRECTORIES
    ]
    key = source_digests, describe_machine(device), os.environ.get(BACKEND_VARIABLE), settings
    return hashlib.sha256(repr(key).encode()).hexdigest()[:12]
