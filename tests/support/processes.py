"""Runs trainers and scripts in subprocesses, and parses their summaries."""

import multiprocessing
import os
import re
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

# gsplat's example and nerfstudio download LPIPS weights at startup; these runs do not evaluate LPIPS.
_PRELUDE = """
import runpy, sys, torch, torchmetrics.image.lpip
torchmetrics.image.lpip.LearnedPerceptualImagePatchSimilarity = torch.nn.Identity
runpy.run_module(sys.argv.pop(1), run_name="__main__")
"""
CPU_LAUNCHER = "gs_addons", "run", "--cpu"
_FORK_SERVER = multiprocessing.get_context("forkserver")
_FORK_SERVER.set_forkserver_preload(["torch", "torch._dynamo", "libcst.matchers", "numba", "scipy.spatial"])


def run_forked(program, *arguments):
    """Run a module name or a script path, and return a `subprocess.CompletedProcess`.

    The process is forked from a server that has imported the dependencies, which takes longer than most of these runs.
    """
    with tempfile.NamedTemporaryFile("r") as stdout, tempfile.NamedTemporaryFile("r") as stderr:
        log_paths = stdout.name, stderr.name
        process = _FORK_SERVER.Process(target=_run_as_main, args=(program, arguments, dict(os.environ), log_paths))
        process.start()
        process.join()
        return subprocess.CompletedProcess(arguments, process.exitcode, stdout.read(), stderr.read())


def _run_as_main(program, arguments, environment, log_paths):
    os.environ.clear()
    os.environ.update(environment)
    for path, stream in zip(log_paths, (sys.stdout, sys.stderr)):
        with open(path, "a") as log:
            os.dup2(log.fileno(), stream.fileno())
    # A new interpreter would not find the modules in pytest's `pythonpath`.
    sys.path = [path for path in sys.path if Path(__file__).parents[1] not in Path(path).parents]
    sys.argv = list(map(str, (program, *arguments)))
    if isinstance(program, str):
        runpy.run_module(program, run_name="__main__")
    else:
        sys.path.insert(0, str(program.parent))
        runpy.run_path(str(program), run_name="__main__")


def start_module(working_directory, *arguments, **environment_overrides):
    """Start a subprocess; `arguments` are a module name and its command-line arguments."""
    command = [sys.executable, "-c", _PRELUDE, *map(str, arguments)]
    environment = {**os.environ, "TORCHDYNAMO_DISABLE": "1", "TQDM_DISABLE": "1", **environment_overrides}
    return subprocess.Popen(
        command, cwd=working_directory, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def wait_for_output(process):
    output = process.communicate()[0]
    assert process.returncode == 0, output[-4000:]
    return output


def parse_counter(summary, hook_name, event):
    return int(re.search(rf"{hook_name}: .*?([\d,]+) {event}", summary)[1].replace(",", ""))
