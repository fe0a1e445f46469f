"""Hooks that record depth maps, error sums and absolute gradients."""

import pytest
import toy

import gs_addons as ga


class SignalProbe(ga.Hook):
    """Computes both rendered signals in two stages of every iteration, and keeps the last results."""

    def setup(self, run):
        run.require(self, render=True, views=True, paint=True)

    def after_backward(self, run):
        view = run.renderer.views[1]
        self.frame, self.depth_map = run.frame(view), run.renderer.render_depth(view)
        self.error_sums = run.renderer.compute_error_sums(self.frame)

    after_step = after_backward

    def check_conservation(self):
        """Each pixel distributes its error, times its alpha, among the Gaussians."""
        expected = ((self.frame.image - self.frame.target).abs().mean(0) * self.depth_map.alpha).sum()
        assert expected > 1 and float(self.error_sums.sum()) == pytest.approx(float(expected), rel=1e-3)

    def check_wall(self, tolerance=0.03):
        """The small trainers' scene is the plane z = 0."""
        self.check_conservation()
        is_covered = self.depth_map.alpha > 0
        assert is_covered.float().mean() > 0.9
        assert (self.depth_map.depth[is_covered] - toy.DEPTH).abs().median() < tolerance
        assert self.depth_map.compute_points()[..., 2][is_covered].abs().median() < tolerance


class GradientProbe(ga.Hook):
    """Records `absolute_gradient` at each selection."""

    def setup(self, run):
        self.is_available, self.values = run.absolute_gradient is not None, []

    def select(self, run, candidates):
        self.values.append(run.absolute_gradient.clone())
        return candidates
