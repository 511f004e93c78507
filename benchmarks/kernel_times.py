"""Where the time goes in `benchmarks.expert_block` and `benchmarks.moe_layer`, kernel by kernel."""

from benchmarks import expert_block, moe_layer
from benchmarks.measure import TOKENS, WEIGHTS, gpu_name, print_kernels


def main():
    print(gpu_name())
    stacks = expert_block.random_stacks()
    for tokens in (32768, 8192):
        passes = expert_block.training_passes(stacks, tokens)
        for name in (expert_block.BASELINE, "nvfp4-rl"):
            print_kernels(f"Forward and backward, {tokens} tokens, {name}", passes[name])
    layer = moe_layer.ours(stacks, WEIGHTS, TOKENS)
    for tokens in moe_layer.TOKEN_COUNTS:
        batches = moe_layer.batches_of(tokens)
        print_kernels(f"Whole layer, {tokens} tokens", moe_layer.graph(layer, batches), len(batches))


if __name__ == "__main__":
    main()
