"""Emulated peak memory against what other projects have published from real GPUs.

    python suites/published_memory.py torchtitan CHECKOUT  # pytorch/torchtitan at 5940ddeb5, with torch 2.7
    python suites/published_memory.py cs336 CHECKOUT  # Wedsonlin/assignment2-systems at 8630bcfe, torch 2.11
    python suites/published_memory.py liger CHECKOUT  # linkedin/Liger-Kernel, with torch 2.7

Each project's own requirements must be installed. Exits 1 if a figure is off by more than 2%.
"""

import base64
import csv
import itertools
import json
import os
import pickle
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

import harness

# GiB reserved on 8 H100s at the first step and at later ones, from the log in that commit's message.
TORCHTITAN = {"default": (42.08, 49.59), "always": (41.89, 49.41), "never": (54.66, 62.18)}


def on_shapes(*words, folder, **variables):
    command = [sys.executable, "-m", "harness", "run", "--backend=emulated", "--shapes-only", *words]
    done = subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return done.stdout + done.stderr


def torchtitan(checkout, folder):
    """Only the vocabulary's size matters, so any tokens and any text will do."""
    words = (bytes(each) for size in (1, 2, 3) for each in itertools.product(range(256), repeat=size))
    lines = (
        f"{base64.b64encode(word).decode()} {n}\n" for n, word in zip(range(128_000), words, strict=False)
    )
    (folder / "tokens").write_text("".join(lines))
    (folder / "corpus").mkdir()
    (folder / "corpus/data.json").write_text((json.dumps({"text": "some text " * 1000}) + "\n") * 100)
    for policy, published in TORCHTITAN.items():
        log = on_shapes(
            *("-n8", "--only-ranks=0", "--gpu-model=H100", checkout / "train.py"),
            f"--job.config_file={checkout}/train_configs/llama3_8b.toml",
            *(
                "--model.tokenizer_path=tokens",
                "--training.dataset=c4_test",
                "--training.dataset_path=corpus",
            ),
            *("--training.steps=3", "--training.seed=0", "--metrics.log_freq=1"),
            f"--training.fsdp_reshard_after_forward={policy}",
            folder=folder,
            PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True",
        )
        first, *later = map(float, re.findall(r"step: .*memory: *([\d.]+)GiB", log))
        yield f"Llama 3 8B, reshard {policy}, step 1, GiB reserved", published[0], first
        yield f"Llama 3 8B, reshard {policy}, later, GiB reserved", published[1], max(later)


class _DataOnly(pickle.Unpickler):
    def find_class(self, module, name):
        raise pickle.UnpicklingError(f"a snapshot has no {module}.{name}")


def _read(snapshot):
    """MiB reserved, and how many allocations it traced."""
    with snapshot.open("rb") as file:
        found = _DataOnly(file).load()
    events = [event for trace in found["device_traces"] for event in trace if event["action"] == "alloc"]
    return sum(segment["total_size"] for segment in found["segments"]) / 2**20, len(events)


def cs336(checkout, folder):
    """Its snapshots do not say whether autocast was on. Those of length 512 have its extra allocations."""
    (folder / "results").mkdir()
    (folder / "work").mkdir()
    path = os.pathsep.join([str(checkout / "cs336-basics"), os.environ.get("PYTHONPATH", "")])
    for length, autocast in (128, "false"), (256, "false"), (512, "true"):
        sizes = f"--vocab_size=10000 --context_length={length} --d_model=1024 --d_ff=4096 --num_layers=24"
        on_shapes(
            *("-n1", checkout / "cs336_systems/nsys_profile.py", *sizes.split(), "--num_heads=16"),
            *("--model_name=medium", "--warmup-steps=5", f"--autocast={autocast}", "--memory-profile=true"),
            "--pattern=full-training-step",
            folder=folder / "work",
            PYTHONPATH=path,
        )
        name = f"results/medium_{length}_training_memory_snapshot.pickle"
        (published, calls), (emulated, own_calls) = _read(checkout / name), _read(folder / name)
        yield f"length {length}, MiB reserved ({calls} allocations, {own_calls} here)", published, emulated


def _liger_step(kernel, size):
    if kernel == "cross_entropy":
        scores, labels = torch.randn(16384, size, device="cuda"), torch.randint(size, (16384,), device="cuda")
        return lambda: nn.functional.cross_entropy(scores.requires_grad_(), labels).backward()
    if kernel == "layer_norm":
        norm, samples = nn.LayerNorm(size).cuda(), torch.randn(4096, size, device="cuda")
        gradient = torch.randn_like(samples)
        return lambda: norm(samples.requires_grad_()).backward(gradient, retain_graph=True)
    samples = torch.randn(4, size, 4096, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    shapes = (4096, 11008), (4096, 11008), (11008, 4096)
    gate, up, down = (nn.Linear(*shape, bias=False).cuda().bfloat16() for shape in shapes)

    def swiglu():
        result = down(nn.functional.silu(gate(samples)) * up(samples))
        result.backward(torch.randn_like(result), retain_graph=True)

    return swiglu


def _liger_peak(kernel, size):
    step = _liger_step(kernel, size)
    for _ in range(3):
        torch.cuda.reset_peak_memory_stats()
        step()
    return torch.cuda.max_memory_allocated() / 2**20


def liger(checkout, folder):
    """The rows for plain torch, against which its kernels are measured."""
    wanted = {("cross_entropy", "32768"), ("layer_norm", "16384"), ("swiglu", "1024"), ("swiglu", "8192")}
    kind = "huggingface", "memory", "full", "NVIDIA A100-SXM4-80GB"
    with (checkout / "benchmark/data/all_benchmark_data.csv").open() as file:
        for row in csv.DictReader(file):
            columns = "kernel_provider", "metric_name", "kernel_operation_mode", "gpu_name"
            if tuple(map(row.get, columns)) == kind and (row["kernel_name"], row["x_value"]) in wanted:
                kernel, size = row["kernel_name"], int(row["x_value"])
                options = {"backend": "emulated", "shapes_only": True, "gpu_model": "A100-80GB"}
                (peak,) = harness.run(_liger_peak, kernel, size, world_size=1, **options)
                yield f"{kernel} of size {size}, MiB allocated", float(row["y_value_50"]), peak


def main(project, checkout):
    worst = 0
    with tempfile.TemporaryDirectory() as folder:
        suite = {"torchtitan": torchtitan, "cs336": cs336, "liger": liger}[project]
        for what, published, emulated in suite(Path(checkout).resolve(), Path(folder)):
            worst = max(worst, abs(error := emulated / published - 1))
            print(f"{what}: published {published:.2f}, emulated {emulated:.2f}, {error:+.2%}", flush=True)
    return worst > 0.02


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
