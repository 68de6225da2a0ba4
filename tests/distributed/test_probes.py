"""Being asked for its state changes nothing on a rank."""

import gc
import threading
import time
import weakref

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

from harness.hangs.watcher import Watcher
from tests.support.programs import cold_mesh, ones, wait_until


@pytest.fixture
def probed_all_the_time(monkeypatch):
    def tick(self, now):
        if now - self._asked_at > 0.02:
            self.ask(now)

    monkeypatch.setattr(Watcher, "tick", tick)


def test_a_probe_keeps_none_of_the_programs_variables(ranks, probed_all_the_time):
    def hold(references):
        variable = threading.Event()
        references.append(weakref.ref(variable))
        time.sleep(0.5)

    def program():
        gc.disable()
        references = []
        thread = threading.Thread(target=hold, args=(references,))
        thread.start()
        hold(references)
        thread.join()
        return wait_until(lambda: [reference() for reference in references] == [None, None], seconds=10)

    assert ranks.run(program, world_size=1, backend="gloo") == [True]


def test_training_survives_being_probed(ranks, probed_all_the_time):
    def program():
        model, mesh = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4))), cold_mesh(shard=2)
        for module in [*model, model]:
            fully_shard(module, mesh=mesh)
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(30):
            for _ in range(2):
                model(ones(4)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return "finished"

    assert ranks.run(program, backend="gloo") == ["finished"] * 2
