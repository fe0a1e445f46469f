"""`gs-addons patch`."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..common.errors import AddonsError, require
from ..common.files import write_bytes
from ..patching.anchors import BACKWARD_CALL
from ..patching.patch import apply_patch, format_manual_instructions, format_unified_diff, revert_patch
from ..patching.recognition import detect_trainer, find_training_script
from ..patching.syntax import AnchorError, Source, find_nodes


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("trainer", type=Path, help="the trainer's directory or its training script")
    parser.add_argument("--diff", action="store_true", help="print a diff for git apply instead of writing")
    parser.add_argument("--revert", action="store_true", help="remove the patch")


def run(arguments: Namespace) -> None:
    script = find_training_script(arguments.trainer)
    original = script.read_bytes()
    source = Source(original, str(script))
    if arguments.revert:
        updated, message = revert_patch(source), f"Removed the patch from {script}"
    else:
        profile = detect_trainer(script)
        try:
            updated = apply_patch(source, profile)
        except AnchorError as error:
            is_trainer = profile.marker_identifiers or find_nodes(source.module, BACKWARD_CALL)
            require(is_trainer, f"{script} is not a known trainer: {error}")
            raise AddonsError(f"{error}, so nothing was written.\n{format_manual_instructions(profile)}") from error
        message = f"Patched {script} as {profile.name}. Train with --addons sharp; undo with --revert."
    if arguments.diff:
        sys.stdout.buffer.write(format_unified_diff(original, updated, script.name))
    elif updated == original:
        print(f"{script} is {'not' if arguments.revert else 'already'} patched; nothing changed")
    else:
        write_bytes(script, updated)
        print(message)
