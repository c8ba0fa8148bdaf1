"""This process's rank among those that torchrun or SLURM started."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True)
class DistributedEnv:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    per_node: int = 1

    @classmethod
    def detect(cls) -> Self:
        env = os.environ
        if "TORCHELASTIC_RUN_ID" in env:
            names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"
            return cls(*(int(env[name]) for name in names))
        if "SLURM_STEP_NUM_TASKS" in env:  # Only srun sets it, so a batch script runs alone.
            tasks = int(env["SLURM_STEP_NUM_TASKS"])
            per_node = tasks // int(env["SLURM_STEP_NUM_NODES"])
            return cls(int(env["SLURM_PROCID"]), tasks, int(env["SLURM_LOCALID"]), per_node)
        return cls()

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def get_shard[Item](self, items: Sequence[Item]) -> Sequence[Item]:
        """The items that this process works on."""
        return items[self.rank :: self.world_size]

    def gather[Output](self, outputs: Iterable[Output]) -> list[Output]:
        """Gather the outputs of every process's shard, in the original order of the items."""
        shards: list[Any] = [list(outputs)] * self.world_size
        if self.world_size > 1:
            self.join().all_gather_object(shards, shards[0])
        return [
            shards[i % self.world_size][i // self.world_size] for i in range(sum(map(len, shards)))
        ]

    def join(self) -> Any:
        """Connect to the other processes, and return `torch.distributed`."""
        from datetime import timedelta

        from lightning.fabric.plugins.environments.slurm import SLURMEnvironment
        from torch import cuda, distributed

        if not distributed.is_initialized():
            if "TORCHELASTIC_RUN_ID" not in os.environ:
                # As torchrun would set them. Lightning's SLURM support refuses `srun --ntasks`.
                env, node = os.environ, self.rank // self.per_node
                env.update(RANK=str(self.rank), LOCAL_RANK=str(self.local_rank))
                env.update(WORLD_SIZE=str(self.world_size), GROUP_RANK=str(node))
                nodes = env.get("SLURM_STEP_NODELIST", "127.0.0.1")
                env.setdefault("MASTER_ADDR", SLURMEnvironment.resolve_root_node_address(nodes))
                env.setdefault(
                    "MASTER_PORT", str(15_000 + int(env.get("SLURM_JOB_ID", "0")) % 10_000)
                )
            distributed.init_process_group(
                "cpu:gloo,cuda:nccl" if cuda.is_available() else "gloo",
                rank=self.rank,
                world_size=self.world_size,
                timeout=timedelta(hours=12),  # A shard of videos may take hours to read.
            )
        return distributed
