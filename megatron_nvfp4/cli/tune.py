from megatron_nvfp4.errors import InputError


def tune() -> None:
    """Find and keep this GPU's fastest tilings for the expert kernels.

    The defaults were tuned on Hopper. A tiling changes the speed and never a forward's bits.
    """
    import torch

    if not torch.cuda.is_available():
        raise InputError(
            "There is no CUDA device, and the CPU's kernels need no tuning. Run this on the GPU."
        )

    from megatron_nvfp4.numerics.kernels.gpu.tilings import tuned_file
    from megatron_nvfp4.study.tune import tune as tune_tilings

    device = torch.device("cuda", torch.cuda.current_device())
    for job, tiling, gain in tune_tilings(device):
        print(f"{job}: {tiling}, {gain:.2f} times the speed", flush=True)
    print(f"Wrote {tuned_file(device)}.")
