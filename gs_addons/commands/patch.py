"""`gs-addons patch`."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..common.errors import AddonsError, require
from ..common.files import write_bytes
from ..patches.profile import TrainerProfile
from ..patching.anchors import BACKWARD_CALL
from ..patching.patch import (
    apply_patch,
    format_manual_instructions,
    format_unified_diff,
    insert_supply_call,
    revert_patch,
)
from ..patching.recognition import detect_trainer, find_training_script
from ..patching.syntax import AnchorError, Source, find_nodes


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("trainer", type=Path, help="the trainer's directory or its training script")
    parser.add_argument("--diff", action="store_true", help="print a diff for git apply instead of writing")
    parser.add_argument("--revert", action="store_true", help="remove the patch")


def run(arguments: Namespace) -> None:
    script = find_training_script(arguments.trainer)
    scripts = dict.fromkeys([script, *filter(Path.is_file, [script.with_name("render.py")])])
    originals = {path: path.read_bytes() for path in scripts}
    sources = {path: Source(contents, str(path)) for path, contents in originals.items()}
    if arguments.revert:
        updated = {path: revert_patch(source) for path, source in sources.items()}
        message = "Removed the patch from {}"
    else:
        profile = detect_trainer(script)
        sources[script] = Source(_patch_training_script(sources[script], profile), str(script))
        updated = {path: insert_supply_call(source, script.parent) for path, source in sources.items()}
        message = f"Patched {{}} as {profile.name}. Train with --addons sharp; undo with --revert."
    changed = [path for path in scripts if updated[path] != originals[path]]
    if arguments.diff:
        sys.stdout.buffer.write(b"".join(format_unified_diff(originals[p], updated[p], p.name) for p in changed))
    elif not changed:
        print(f"{script} is {'not' if arguments.revert else 'already'} patched; nothing changed")
    else:
        for path in changed:
            write_bytes(path, updated[path])
        print(message.format(" and ".join(map(str, changed))))


def _patch_training_script(source: Source, profile: TrainerProfile) -> bytes:
    try:
        return apply_patch(source, profile)
    except AnchorError as error:
        is_trainer = profile.marker_identifiers or find_nodes(source.module, BACKWARD_CALL)
        require(is_trainer, f"{source.name} is not a known trainer: {error}")
        raise AddonsError(f"{error}, so nothing was written.\n{format_manual_instructions(profile)}") from error
