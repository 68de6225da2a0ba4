"""Lightning's checkpoints, resumed with `ckpt_path="last"`:

mesh-harness run -n 2 --backend emulated --crash-test out suites/saves/with_lightning.py
"""

import lightning
import torch


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 4)

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.layer(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


lightning.seed_everything(0)
samples = torch.utils.data.TensorDataset(torch.randn(16, 8), torch.randint(4, (16,)))
saving = lightning.pytorch.callbacks.ModelCheckpoint("out", save_last=True)
trainer = lightning.Trainer(
    devices=2, max_epochs=3, logger=False, callbacks=[saving], enable_progress_bar=False
)
trainer.fit(Model(), torch.utils.data.DataLoader(samples, 4, shuffle=True), ckpt_path="last")
