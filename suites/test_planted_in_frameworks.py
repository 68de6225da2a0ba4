"""A race and a hang, planted in jobs that Lightning and Accelerate launch, are named to the line.

pytest suites/test_planted_in_frameworks.py
"""

import sys

import pytest

from tests.support.commands import marked, mesh_harness

FAULTS = """
import sys, torch, torch.distributed as dist

def log(loss):
    loss = loss.detach().clone()
    if sys.argv[1] == "race":
        dist.all_reduce(loss, async_op=True)
        print(loss / 2)  # race
    if sys.argv[1] == "hang" and dist.get_rank() == 0:
        dist.recv(loss, 1)  # hang
        print(loss)

loader = torch.utils.data.DataLoader(torch.randn(16, 4), 2)
"""
JOBS = {
    "lightning": """
import lightning

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        log(loss := self.layer(batch).mean())
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

lightning.Trainer(devices=2, max_epochs=1, barebones=True).fit(Model(), loader)
""",
    "accelerate": """
import accelerate

accelerator, model = accelerate.Accelerator(), torch.nn.Linear(4, 1)
model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters()), loader)
for batch in loader:
    log(loss := model(batch).mean())
    accelerator.backward(loss)
    optimizer.step(), optimizer.zero_grad()
accelerator.end_training()
""",
}
LAUNCHERS = {
    "lightning": [sys.executable],
    "accelerate": ["accelerate", "launch", "--multi_gpu", "--num_processes", "2"],
}


@pytest.mark.parametrize(("fault", "verdict"), [("none", ""), ("race", "StreamRace"), ("hang", "Deadlock")])
@pytest.mark.parametrize("framework", JOBS)
def test_it_is_named(framework, fault, verdict, tmp_path):
    (script := tmp_path / "train.py").write_text(FAULTS + JOBS[framework])
    done = mesh_harness("exec", "--timeout=150", "--", *LAUNCHERS[framework], script, fault)
    assert done.returncode == bool(verdict), done.stdout
    if verdict:
        assert marked(script, fault) in done.stdout.partition(verdict)[2], done.stdout
