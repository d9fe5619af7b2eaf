"""The description of the machine that is stored with a run."""

import platform
from typing import Any

import psutil

from gluetune.core.memory import Device


def describe_hardware(device: Device) -> dict[str, Any]:
    """Return the device, the memory and the system and, if torch ran the model, what it says of the host."""
    host = {"memory_mb": psutil.virtual_memory().total // 2**20, "system": platform.system()}
    if device is None:
        return {"device": "cpu", **host}

    import torch

    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "processor": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
        "threads": torch.get_num_threads(),
        **host,
    }
