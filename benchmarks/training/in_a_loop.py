"""A `Job` in a plain loop, with `guard.protect`."""

from benchmarks.training import in_lightning


class Training(in_lightning.Training):
    callbacks = ()

    def __init__(self, job, device):
        super().__init__(job.but(has_forward=True), device)

    def fit(self, callbacks, before_step):
        device = "cuda" if self._device == "gpu" else "cpu"
        model, optimizer = self.model.to(device), self.model.configure_optimizers()
        for guard in callbacks:
            guard.protect(model)
        for _ in range(self._job.epochs):
            for x, y in self._loader:
                before_step()
                (model(x.to(device)) - y.to(device)).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()

    def callbacks_owner(self):
        return self

    def guards_seams(self):
        slot = "_compiled_call_impl"
        return [(module, slot) for module in self.model.modules() if slot in vars(module)]
