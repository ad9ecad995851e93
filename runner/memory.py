"""How much memory this process may count on."""

import contextlib
from pathlib import Path

import mlx.core as mx
import psutil

_CGROUPS = Path("/sys/fs/cgroup")


def free_memory() -> int:
    """Bytes that can be taken without swapping, on the device that holds the model."""
    device = mx.device_info()
    if mx.default_device() == mx.gpu and not mx.metal.is_available():
        return int(device["free_memory"])
    limits = [psutil.virtual_memory().available, *container_headroom(_CGROUPS, Path("/proc/self/cgroup"))]
    if size := device.get("max_recommended_working_set_size"):
        limits.append(int(size) - mx.get_active_memory())
    return min(limits)


def container_headroom(root: Path, membership: Path) -> list[int]:
    """What each control group above this process still allows. File pages that can be dropped count as free."""
    folders = {
        root: ("memory.max", "memory.current"),
        root / "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes"),
    }
    with contextlib.suppress(OSError):
        for line in membership.read_text().splitlines():
            if line.startswith("0::/"):
                own = Path(line.removeprefix("0::/"))
                folders |= {root / group: folders[root] for group in (own, *own.parents)}
    headroom = []
    for folder, names in folders.items():
        with contextlib.suppress(OSError, ValueError):  # no such group, or a limit of "max"
            limit, used = (int((folder / name).read_text()) for name in names)
            stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            headroom.append(limit - used + int(stat.get("inactive_file", 0)) + int(stat.get("active_file", 0)))
    return headroom
