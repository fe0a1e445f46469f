"""Runs the small trainers in the test process."""

import dataclasses
import functools
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import toy

import gs_addons as ga
import gs_addons.patched
from gs_addons.commands.run import _parse_with_original_lines
from gs_addons.cuda_emulation.install import build_extension_modules
from gs_addons.engine.run_record import DEGRADED_EXIT_STATUS
from gs_addons.patching.patch import apply_patch
from gs_addons.patching.recognition import detect_rasterizer, detect_trainer
from gs_addons.patching.syntax import Source

TRAINERS_DIRECTORY = Path(__file__).parents[1] / "trainers"
DEVICE = "cpu"
PAPER_SHARP_HOOKS = "gs_addons:BlurDensifier+gs_addons:SoftOpacityAttenuator"
ERROR_BASED_HOOKS = "error_densifier:ErrorDensifier+gs_addons:LongAxisSplitter+gs_addons:StagedPruner"
# These keep the trainer's densification, which every preset but denoise replaces.
SELECTING_HOOKS = f"{PAPER_SHARP_HOOKS}+gs_addons:Annealer+gs_addons:StagedPruner"
COMBINED_PRESETS = f"{SELECTING_HOOKS}+denoise", "fast+compact+denoise"
FAMILIES = "vanilla_2023", "vanilla_2024", "mip_splatting", "pixel_gs", "mcmc", "steepgs", "compact_3dgs"


@functools.lru_cache(maxsize=None)
def _patch_script(code, name, profile):
    return apply_patch(Source(code, name), profile)


def load_trainer(monkeypatch, family, patch=False, name="trainer"):
    """Execute a small trainer's script on `DEVICE` and return its globals."""
    script = family if isinstance(family, Path) else TRAINERS_DIRECTORY / f"{family}.py"
    profile, code = detect_trainer(script), script.read_bytes()
    monkeypatch.setattr(toy, "DEVICE", DEVICE)
    monkeypatch.setattr(sys, "stdout", sys.stdout)  # the trainer replaces sys.stdout
    for module_name, module in build_extension_modules(detect_rasterizer(script, sys.argv), script).items():
        monkeypatch.setitem(sys.modules, module_name, module)
    script_globals = {"__name__": name}
    code = _patch_script(code, script.name, profile) if patch else code
    try:
        exec(compile(_parse_with_original_lines(script, code), str(script), "exec"), script_globals)
    except SystemExit as script_exit:  # a degraded run exits after the script's last line
        if script_exit.code != DEGRADED_EXIT_STATUS:
            raise
    return script_globals


def run_trainer(monkeypatch, family, *arguments, patch=True, extra_hooks=()):
    """Run a small trainer as `__main__`. Return the model and the runner (None if no hooks were attached)."""
    monkeypatch.setattr(sys, "argv", ["train.py", *map(str, arguments)])
    runners = [None]

    def attach_with_extra_hooks(model, hooks, **options):
        runners.append(ga.attach(model, [*hooks, *extra_hooks], **options))
        return runners[-1]

    is_enabled = (lambda: True) if extra_hooks else gs_addons.patched.is_wanted
    with mock.patch.multiple(
        gs_addons.patched, attachment=SimpleNamespace(attach=attach_with_extra_hooks), is_wanted=is_enabled
    ):
        return load_trainer(monkeypatch, family, patch, "__main__")["trained"], runners[-1]


class TrainerHarness:
    """A small trainer's model and scene, for tests that drive the training loop themselves."""

    def __init__(self, monkeypatch, family="vanilla_2023", background=0.0, columns=20, size=None, **schedule):
        script_globals = load_trainer(monkeypatch, family)
        self.opt = toy.make_parser().parse_args([])
        vars(self.opt).update(schedule)
        self.model = script_globals["Model"]()
        self.views = toy.Scene(self.model, columns, **(size or {})).getTrainCameras()
        self.model.training_setup(self.opt)
        if family == "mip_splatting":
            self.model.compute_3D_filter(self.views)
        options = {"depth_threshold": 1.0} if family == "pixel_gs" else {}
        self.render = lambda view, **extra: script_globals["render"](
            view, self.model, torch.full((3,), background, device=DEVICE), **options, **extra
        )
        self.addons = None

    def attach_hooks(self, hooks, **options):
        self.addons = ga.attach(
            self.model, hooks, **{"opt": self.opt, "views": self.views, "render": self.render, **options}
        )
        return self.addons

    def run_backward(self, iteration):
        view = self.views[iteration % len(self.views)]
        outputs = self.render(view)
        (outputs["render"] - view.original_image).abs().mean().backward()
        if "screen" in outputs:
            self.model.accumulate_gradients(outputs["screen"], outputs["visible"])
        if self.addons:
            self.addons.after_backward(iteration, view, outputs["render"], view.original_image)

    def step_optimizer(self, iteration):
        self.model.optimizer.step()
        self.model.optimizer.zero_grad(set_to_none=True)
        if self.addons:
            self.addons.after_step(iteration)

    def train_iterations(self, iterations, densify=False):
        for iteration in iterations:
            self.run_backward(iteration)
            if densify and toy.is_densification_step(self.opt, iteration):
                with torch.no_grad():
                    self.model.densify_and_prune(self.opt.densify_grad_threshold, 0.005, 4.0, None)
            self.step_optimizer(iteration)
        return self

    def compute_error(self):
        return sum(float((self.render(v)["render"].detach() - v.original_image).square().mean()) for v in self.views)


def has_equal_parameters(expected, actual):
    return all(torch.equal(a, b) for a, b in zip(expected.get_rows(), actual.get_rows()))


def has_every_hook_fired(runner):
    """KernelFusion is excepted, because it has nothing to fuse on a CPU."""
    return all(any(runner.run.counts[type(hook).__name__].values()) for hook in runner.hooks if hook.key != "fusion")


@dataclasses.dataclass
class ScriptedEditHook(ga.Hook):
    """Returns `edit(run)` from `after_step` at each of `iterations`."""

    iterations: object
    edit: object

    def after_step(self, run):
        return self.edit(run) if run.iteration in self.iterations else None


class TrainingRecorder(ga.Hook):
    """Records the Gaussian count and every hook's counters at the end of each iteration.

    Hooks are called in class name order, so this class name must sort after those of the built-in hooks.
    """

    def __init__(self):
        self.counts, self.counters = {}, {}

    def after_backward(self, run):
        # Edits are applied after all hooks have returned, so their effect is visible only in the next iteration.
        previous_iteration = run.iteration - 1
        if previous_iteration in self.counts:
            self.counts[previous_iteration] = len(run.primitives.means)
            edits = {
                key: count
                for key, count in self._read_counters(run).items()
                if key[1] in ("changed", "split", "pruned")
            }
            self.counters[previous_iteration].update(edits)

    def after_step(self, run):
        self.counts[run.iteration], self.counters[run.iteration] = len(run.primitives.means), self._read_counters(run)

    def _read_counters(self, run):
        return {
            (hook_name, event): count for hook_name, events in run.counts.items() for event, count in events.items()
        }

    def get_event_iterations(self, hook_name, event):
        totals = {iteration: counters.get((hook_name, event), 0) for iteration, counters in self.counters.items()}
        return [iteration for iteration, total in totals.items() if total != totals.get(iteration - 1, 0)]


def get_row_state_tensors(rows):
    """Return every per-Gaussian tensor that the hooks have declared."""
    return [column.tensor for column in rows._columns.values()]
