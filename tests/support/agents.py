"""A job under torchrun agents on loopback, each standing for a node."""

import contextlib
import multiprocessing
import os
import socket
import sys
from importlib import import_module

import psutil

# Agents are forked, which spares each its own import of torch. Their ranks start as usual.
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["torch.distributed.run"])


def kill_agent(agent):
    agent.kill()


def kill_tree(agent):
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in [*psutil.Process(agent.pid).children(recursive=True), agent]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def _torchrun(arguments, environment, log):
    os.chdir(log.parent)
    os.environ.clear()
    os.environ.update(environment)
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    import_module("torch.distributed.run").main(arguments)


class Job:
    def __init__(self, folder, ranks_by_node, *arguments, **environment):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        loopback = "lo" if sys.platform == "linux" else "lo0"
        environment |= {"GLOO_SOCKET_IFNAME": loopback, "COLUMNS": "200", "OMP_NUM_THREADS": "1"}
        self.logs, self.agents = [folder / f"node{node}.log" for node in range(len(ranks_by_node))], []
        for node, (log, ranks) in enumerate(zip(self.logs, ranks_by_node, strict=True)):
            place = f"--nnodes={len(self.logs)} --node-rank={node} --nproc-per-node={ranks}"
            launch = [*place.split(), "--master-addr=127.0.0.1", f"--master-port={port}", *arguments]
            log.write_text("")
            self.agents.append(_FORKS.Process(target=_torchrun, args=(launch, os.environ | environment, log)))
            self.agents[-1].start()

    @property
    def output(self):
        return "\n".join(log.read_text() for log in self.logs)

    def finish(self):
        for agent in self.agents:
            agent.join(timeout=150)
        print(self.output)
        assert not any(agent.is_alive() for agent in self.agents), "the job did not end"
        return [agent.exitcode for agent in self.agents]

    def end(self):
        for agent in self.agents:
            if agent.is_alive():
                kill_tree(agent)
                agent.join()
