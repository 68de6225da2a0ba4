"""An audit that could check nothing is no pass, however the job was started."""

import sys

import pytest

from tests.support.commands import mesh_harness

JOIN = "import torch, torch.distributed as dist\ndist.init_process_group('gloo')\n"
UNKNOWN_LAYOUT = """
torch.manual_seed(dist.get_rank())
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(3):
    optimizer.zero_grad()
    model(torch.randn(2, 4)).sum().backward()
    dist.all_reduce(summary := model.weight.grad.sum(0))
    model.weight.grad += summary
    optimizer.step()
"""
RUN = ["run", "-n", "2", "--audit"]
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
EXEC = ["exec", "--audit", "--", sys.executable]


@pytest.mark.parametrize(
    ("command", "script", "words"),
    [
        (RUN, JOIN, "saw no optimizer step"),
        (RUN, JOIN + UNKNOWN_LAYOUT, "no rule across ranks could run"),
        (EXEC + TORCHRUN, JOIN + UNKNOWN_LAYOUT, "no rule across ranks could run"),
        (EXEC, "import torch; torch.ones(1).cuda()", "optimizer step"),
    ],
    ids=["run, no step", "run, no layout", "exec, no layout", "exec, no step"],
)
def test_it_exits_3_and_says_why(command, script, words, tmp_path):
    (tmp_path / "train.py").write_text(script)
    done = mesh_harness(*command, tmp_path / "train.py")
    assert (done.returncode, words in done.stdout) == (3, True), done.stdout
