"""A recipe in a Megatron-Bridge script: import a Hugging Face model, train it under the recipe, save it.

The training is a few steps of SGD on one batch of random tokens. In a real run, Bridge's `pretrain` or
`finetune` takes the same provider as its `ConfigContainer.model`. Needs megatron-bridge and a GPU:

    torchrun --nproc-per-node 1 examples/with_bridge.py MODEL CHECKPOINT
"""

import argparse

import torch
from megatron.bridge import AutoBridge

from megatron_nvfp4.hosts import pre_wrap_hook


def train(model: str, checkpoint: str, recipe: str, steps: int) -> None:
    bridge = AutoBridge.from_hf_pretrained(model)
    provider = bridge.to_megatron_provider()
    provider.register_pre_wrap_hook(pre_wrap_hook(recipe))  # the one line that the recipe needs
    provider.gradient_accumulation_fusion = False  # it needs DDP, which this loop does without
    provider.finalize()
    [chunk] = provider.provide_distributed_model(wrap_with_ddp=False)

    optimizer = torch.optim.SGD(chunk.parameters(), lr=0.1)
    tokens = torch.randint(provider.vocab_size, (2, 33), generator=torch.Generator().manual_seed(0)).cuda()
    for step in range(steps):
        logits = chunk(tokens[:, :-1], None, None)
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step + 1}  loss {loss.item():.4f}")

    # An ordinary BF16 checkpoint of Bridge's, which loads with or without this package.
    bridge.save_megatron_model([chunk], checkpoint)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="A Hugging Face MoE model: its id or its folder.")
    parser.add_argument("checkpoint", help="The folder to save to.")
    parser.add_argument("--recipe", default="nvfp4-rl")
    parser.add_argument("--steps", type=int, default=5)
    train(**vars(parser.parse_args()))
