"""Trainers on one machine meet through a file, because torch's usual TCP store listens on every interface."""

import tempfile
from dataclasses import dataclass
from typing import Any

import ray
from ray.train.backend import Backend
from ray.train.torch import TorchConfig
from ray.train.torch import config as ray_torch


class FileBackend(ray_torch._TorchBackend):
    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        worker_group.execute(ray_torch._set_torch_distributed_env_vars)
        self._folder = tempfile.TemporaryDirectory(prefix="flowmark-")
        settings = {
            "backend": backend_config.backend,
            "world_size": len(worker_group),
            "init_method": f"file://{self._folder.name}/store",
        }
        ray.get(
            [
                worker_group.execute_single_async(
                    rank, ray_torch._setup_torch_process_group, world_rank=rank, **settings
                )
                for rank in range(len(worker_group))
            ]
        )

    def on_shutdown(self, worker_group: Any, backend_config: Any) -> None:
        super().on_shutdown(worker_group, backend_config)
        self._folder.cleanup()


@dataclass
class OneMachineConfig(TorchConfig):
    @property
    def backend_cls(self) -> type[Backend]:
        return FileBackend
