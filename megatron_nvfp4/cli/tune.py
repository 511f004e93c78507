from megatron_nvfp4.errors import InputError


def tune() -> None:
    """Tune the expert kernels for this kind of GPU.

    This times several tilings, which are ways to divide a matrix product among GPU threads, and stores the
    fastest in ~/.cache/megatron_nvfp4 for later runs. The defaults were tuned on Hopper GPUs. A tiling is
    kept only if it leaves the results of a forward pass unchanged.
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
