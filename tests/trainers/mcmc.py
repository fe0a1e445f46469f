"""A small trainer modeled on 3DGS-MCMC: in-place relocation, stale statistics, inline noise and a config file."""

import json
import pathlib

import torch
import toy


class Model(toy.Model):
    def densification_postfix(
        self, new_xyz, new_features_dc, new_features_rest, new_opacities, new_scaling, new_rotation, reset_params=True
    ):
        self.append_rows([new_xyz, new_features_dc, new_features_rest, new_opacities, new_scaling, new_rotation])

    def _sample_alives(self, probs, num, alive_indices=None):
        # Stratified instead of random sampling, so that a resumed run is reproducible.
        quantiles = (torch.arange(num, device=toy.DEVICE) + 0.5) / num * probs.sum()
        indices = torch.searchsorted(probs.cumsum(0), quantiles).clamp(max=len(probs) - 1)
        indices = indices if alive_indices is None else alive_indices[indices]
        return indices, indices.bincount()[:, None]

    def update_sources(self, sources, counts):
        from diff_gaussian_rasterization import compute_relocation

        old = self._opacity[sources, 0].sigmoid(), self._scaling[sources].exp()
        opacities, scales = compute_relocation(*old, counts[sources, 0] + 1, None, 51)
        self._opacity[sources], self._scaling[sources] = opacities.clamp(min=0.005).logit(1e-6)[:, None], scales.log()
        return self.get_rows(sources)

    def relocate_gs(self, dead_mask=None):
        alive = (~dead_mask).nonzero()[:, 0]
        if dead_mask.any():
            sample = self._sample_alives(
                alive_indices=alive, probs=self._opacity[alive, 0].sigmoid(), num=int(dead_mask.sum())
            )
            for attribute, values in zip(toy.ATTRIBUTES.values(), self.update_sources(*sample)):
                getattr(self, attribute)[dead_mask] = values

    def add_new_gs(self, cap_max):
        count = max(0, min(cap_max, len(self._xyz) * 21 // 20) - len(self._xyz))
        if count:
            sample = self._sample_alives(probs=self._opacity[:, 0].sigmoid(), num=count)
            self.densification_postfix(*self.update_sources(*sample), reset_params=False)
        return count


def render(camera, model, background):
    return {"render": toy.rasterize_model(camera, model, background)[1]}


def training(options):
    model = Model()
    scene = toy.Scene(model)
    model.training_setup(options)
    steps = toy.prepare_steps(model, options)
    print(len(scene.getTrainCameras()), "views")
    for step in steps:
        camera, background = toy.pick_camera(scene, step), toy.pick_background(options)
        outputs = render(camera, model, background)
        rendered = outputs["render"]
        target = camera.original_image.to(toy.DEVICE)
        loss = (rendered - target).abs().mean()
        loss.backward()

        with torch.no_grad():
            if step == options.iterations:
                toy.save_model(model, options)
            if toy.is_densification_step(options, step):
                model.relocate_gs(dead_mask=model._opacity[:, 0].sigmoid() <= 0.005)
                model.add_new_gs(cap_max=arguments.cap_max)
            if step < options.iterations:
                model.optimizer.step()
                model.optimizer.zero_grad(set_to_none=True)

                def compute_noise_gate(opacities):
                    return (100 * (0.005 - opacities)).sigmoid()

                samples = torch.randn_like(model._xyz)
                perturbation = samples * model._scaling.exp() ** 2 * compute_noise_gate(model._opacity.sigmoid())
                perturbation = perturbation * arguments.noise_lr * toy.LEARNING_RATES["xyz"]
                model._xyz.add_(perturbation)
            toy.save_checkpoint(model, options, step)
    return model


if __name__ == "__main__":
    command_line = toy.make_parser()
    command_line.add_argument("--cap_max", type=int, default=1000)
    command_line.add_argument("--noise_lr", type=float, default=5e3)
    command_line.add_argument("--config", type=pathlib.Path)
    arguments = command_line.parse_args()
    if arguments.config:
        vars(arguments).update(json.loads(arguments.config.read_text()))
    toy.start_process()
    trained = training(arguments)
