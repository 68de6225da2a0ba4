"""Composer's checkpoints, with `autoresume`:

mesh-harness run -n 2 --backend emulated --crash-test out suites/saves/with_composer.py
"""

import torch
from composer import Trainer
from composer.models import ComposerClassifier
from composer.utils import dist, reproducibility

reproducibility.seed_all(0)
dist.initialize_dist("gpu")
samples = torch.utils.data.TensorDataset(torch.randn(48, 8), torch.randint(4, (48,)))
model = ComposerClassifier(torch.nn.Linear(8, 4), num_classes=4)
Trainer(
    model=model,
    train_dataloader=torch.utils.data.DataLoader(samples, 4, sampler=dist.get_sampler(samples, shuffle=True)),
    optimizers=torch.optim.AdamW(model.parameters()),
    max_duration="6ba",
    device="gpu",
    precision="fp32",
    seed=0,
    run_name="job",
    save_folder="out",
    save_interval="2ba",
    autoresume=True,
    progress_bar=False,
).fit()
