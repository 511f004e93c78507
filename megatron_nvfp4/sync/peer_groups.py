"""Forms a process group with each rank of an engine that neither a folder nor a shared GPU reaches."""

from dataclasses import asdict
from functools import partial
from operator import methodcaller
from typing import Any

import torch

from megatron_nvfp4.engines.http import in_background
from megatron_nvfp4.errors import InputError, RunError
from megatron_nvfp4.sync.collectives import Ranks
from megatron_nvfp4.sync.engine_pool import EnginePool
from megatron_nvfp4.transfer.sender import MessageSender, ReceiverInfo, lost_connection, share_a_gpu
from megatron_nvfp4.transfer.transports import Meeting, PeerGroup


def form_groups(sender: MessageSender, ranks: Ranks, pool: EnginePool) -> None:
    """All ranks call this together."""
    sender.drop()
    devices = ranks.gather(sender.device_info)
    for index, engine in sender.engines.items():
        pairs = [(ours, theirs) for ours in devices for theirs in engine.device_info]
        apart = [pair for pair in pairs if not share_a_gpu(*pair)]
        if engine.folder is None and apart:
            on_gpu = all(ours and theirs for ours, theirs in pairs)
            for ours, theirs in apart if on_gpu else ():
                _require_same_nccl(ours, theirs, engine.name)
            senders = [
                [rank for rank, ours in enumerate(devices) if not share_a_gpu(ours, theirs)]
                for theirs in engine.device_info
            ]
            host, port = pool.on_plugins(methodcaller("open_store"), [index])[index]
            meeting = Meeting(host, port, senders, on_gpu, engine.timeout)
            asked = pool.start_on_plugins({index: methodcaller("join", **asdict(meeting))})
            joined = in_background(partial(_join, meeting, engine, ranks.rank, sender.device))
            ranks.settle([*asked.values(), joined])
            sender.groups |= {(index, rank): group for rank, group in joined.result().items()}


def _join(meeting: Meeting, engine: ReceiverInfo, sender: int, device: torch.device) -> dict[int, PeerGroup]:
    """In the same order on every rank, so that none waits for one that waits for it."""
    if device.type == "cuda":
        torch.cuda.set_device(device)  # each thread has its own
    try:
        return {
            rank: PeerGroup(meeting, rank, sender, device)
            for rank, senders in enumerate(meeting.senders)
            if sender in senders
        }
    except RuntimeError as error:
        raise RunError(
            f"{lost_connection(engine, error)} Every rank of the trainer and the engine must reach "
            f"{meeting.host}."
        ) from error


def _require_same_nccl(ours: dict[str, Any], theirs: dict[str, Any], engine: str) -> None:
    if ours["nccl"] != theirs["nccl"]:
        raise InputError(
            f"{engine} has NCCL {theirs['nccl']} and the trainer {ours['nccl']}, which refuse each other. "
            f"Install nvidia-nccl-cu13=={theirs['nccl']} for the trainer, or use the disk transport."
        )
    if ours["cumem"] != theirs["cumem"]:
        raise InputError(
            f"{engine} runs with NCCL_CUMEM_ENABLE={theirs['cumem']} and the trainer with {ours['cumem']}, "
            "so a transfer would hang. Give both sides the same value before they start."
        )
