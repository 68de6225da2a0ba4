"""The peak memory of three training steps of real models, to hold the emulation against a GPU.

    python suites/gpu_memory.py llama                                                   # on a GPU
    mesh-harness exec --gpus 1 --gpu-model H100 --shapes-only -- python suites/gpu_memory.py llama

It prints one line of JSON, in MiB. It needs transformers and torchvision, and downloads nothing.
"""

import json
import sys

import torch
import torch.distributed as dist
from torch import nn

MIB = 2**20


def language_model(kind, batch, length, head="ForCausalLM", dtype=torch.float32, padded=False, **sizes):
    import transformers

    config = getattr(transformers, f"{kind}Config")(**sizes)
    with torch.device("cuda"):
        model = getattr(transformers, kind + head)(config).to(dtype)
    tokens = torch.randint(config.vocab_size, (batch, length)).cuda()
    mask = (torch.arange(length) < length - 7).expand(batch, -1).long().cuda() if padded else None
    return model, lambda model: model(input_ids=tokens, labels=tokens, attention_mask=mask).loss


def classifier(model, *shape, classes=1000):
    samples, labels = torch.randn(shape, device="cuda"), torch.randint(classes, shape[:1]).cuda()
    return model.cuda(), lambda model: nn.functional.cross_entropy(model(samples).flatten(1), labels)


def vision(name, batch):
    import torchvision

    return classifier(torchvision.models.get_model(name), batch, 3, 224, 224)


def llama(**options):
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 6, "use_cache": False}
    return language_model("Llama", 2, 2048, num_attention_heads=16, num_key_value_heads=4, **sizes, **options)


def t5():
    return language_model("T5", 8, 512, head="ForConditionalGeneration", decoder_start_token_id=0)


def checkpointed():
    model, loss = llama(dtype=torch.bfloat16)
    model.gradient_checkpointing_enable()
    return model, loss


def alone_in_a_group():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)


def sharded():
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    alone_in_a_group()
    model, loss = llama()
    for part in *model.model.layers, model:
        fully_shard(part, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    return model, loss


def replicated():
    alone_in_a_group()
    model, loss = language_model("GPT2", 8, 512, head="LMHeadModel")
    return nn.parallel.DistributedDataParallel(model), loss


def mlp():
    layers = [layer for _ in range(8) for layer in (nn.Linear(4096, 4096), nn.GELU())]
    return classifier(nn.Sequential(*layers), 8192, 4096)


def encoder():
    layer = nn.TransformerEncoderLayer(512, 8, batch_first=True)
    return classifier(nn.TransformerEncoder(layer, 6), 16, 512, 512)


class Recurrent(nn.LSTM):
    def forward(self, samples):
        return super().forward(samples)[0][:, -1]


# Each with autocast's dtype, and the optimizer's options.
JOBS = {
    "mlp": (mlp, None, {}),
    "encoder": (encoder, None, {}),
    "gpt2": (lambda: language_model("GPT2", 8, 1024, head="LMHeadModel"), torch.bfloat16, {"fused": True}),
    "bert": (lambda: language_model("Bert", 16, 512, head="ForMaskedLM", padded=True), torch.float16, {}),
    "t5": (t5, None, {}),
    "llama": (llama, torch.bfloat16, {}),
    "llama-checkpointed": (checkpointed, None, {"fused": True}),
    "llama-fsdp2": (sharded, None, {"fused": True}),
    "gpt2-ddp": (replicated, torch.bfloat16, {}),
    "vit": (lambda: vision("vit_b_16", 64), torch.bfloat16, {}),
    "resnet50": (lambda: vision("resnet50", 64), torch.float16, {}),
    "lstm": (lambda: classifier(Recurrent(1024, 1024, 2, batch_first=True), 64, 128, 1024), None, {}),
}


def train(name):
    make, dtype, options = JOBS[name]
    model, loss_of = make()
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    for _ in range(3):
        with torch.autocast("cuda", dtype, enabled=bool(dtype)):
            loss = loss_of(model.train())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    torch.cuda.synchronize()
    peaks = {"allocated": torch.cuda.max_memory_allocated(), "reserved": torch.cuda.max_memory_reserved()}
    free, total = torch.cuda.mem_get_info()
    peaks["outside"] = total - free - torch.cuda.memory_reserved()  # if the GPU has no other process
    return {"job": name} | {kind: round(size / MIB, 1) for kind, size in peaks.items()}


if __name__ == "__main__":
    print(json.dumps(train(sys.argv[1])))
