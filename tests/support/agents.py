"""A job under torchrun agents on loopback, each standing for a node."""

import contextlib
import os
import socket
import subprocess
import sys

import psutil


def kill_tree(agent):
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in [*psutil.Process(agent.pid).children(recursive=True), agent]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


class Job:
    def __init__(self, folder, ranks_by_node, *arguments, **environment):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        loopback = "lo" if sys.platform == "linux" else "lo0"
        environment |= {"GLOO_SOCKET_IFNAME": loopback, "COLUMNS": "200", "OMP_NUM_THREADS": "1"}
        self.logs, self.agents = [folder / f"node{node}.log" for node in range(len(ranks_by_node))], []
        for node, (log, ranks) in enumerate(zip(self.logs, ranks_by_node, strict=True)):
            place = f"--nnodes={len(self.logs)} --node-rank={node} --nproc-per-node={ranks}"
            launch = f"-m torch.distributed.run {place} --master-addr=127.0.0.1 --master-port={port}"
            with log.open("w") as file:
                command = [sys.executable, *launch.split(), *arguments]
                self.agents.append(
                    subprocess.Popen(
                        command, cwd=folder, env=os.environ | environment, stdout=file, stderr=file
                    )
                )

    @property
    def output(self):
        return "\n".join(log.read_text() for log in self.logs)

    def finish(self):
        statuses = [agent.wait(timeout=150) for agent in self.agents]
        print(self.output)
        return statuses

    def end(self):
        for agent in self.agents:
            if agent.poll() is None:
                kill_tree(agent)
                agent.wait()
