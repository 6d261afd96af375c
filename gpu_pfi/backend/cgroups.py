"""The limits that Linux control groups put on this process: a container's, a job's or a service's.

A limit holds for all groups below its own, so each group up to the root is asked.
"""

import math
import re
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

PROCESS = Path("/proc/self")

NO_LIMIT = 1 << 62
"""Version 1 writes a number above this one for none."""


def memory_within_limits(free: int) -> int:
    """As much of the machine's `free` bytes as this process may take."""
    for folder, version in _groups("memory"):
        with suppress(ValueError):
            if version == 2:
                free = min(free, _free_v2(folder))
                continue
            counts = _counts(folder)
            if counts.get("hierarchical_memory_limit", 0) > NO_LIMIT:
                break  # no group above has a limit either
            free = min(free, _free_v1(folder, counts))
    return max(free, 0)


def cores_within_limits(cores: int) -> int:
    """As many of these cores as the quotas of CPU time can keep busy."""
    for folder, version in _groups("cpu"):
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if version == 1 else ("cpu.max",)
        with suppress(ValueError):  # "max", or no file
            quota, period = map(int, " ".join(_read(folder, name) for name in names).split())
            if quota > 0 and period > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores


def _free_v1(folder: Path, counts: dict[str, int]) -> int:
    # This limit includes those of groups above the container, whose folders are hidden.
    limit = counts.get("hierarchical_memory_limit") or int(_read(folder, "memory.limit_in_bytes"))
    cached = counts.get("total_active_file", 0) + counts.get("total_inactive_file", 0)
    return min(limit, limit - int(_read(folder, "memory.usage_in_bytes") or 0) + cached)


def _free_v2(folder: Path) -> int:
    # Above `memory.high` a process is not killed, but slowed almost to a halt.
    limits = [_read(folder, name) for name in ("memory.max", "memory.high")]
    limit = min((int(text) for text in limits if text.isdigit()), default=None)
    if limit is None:
        return NO_LIMIT
    counts = _counts(folder)
    # The count `file` would include shared memory, which cannot be dropped.
    cached = sum(counts.get(name, 0) for name in ("active_file", "inactive_file"))
    cached += counts.get("slab_reclaimable", 0)
    return min(limit, limit - int(_read(folder, "memory.current") or 0) + cached)


def _counts(folder: Path) -> dict[str, int]:
    words = _read(folder, "memory.stat").split()
    return dict(zip(words[::2], map(int, words[1::2]), strict=True))


def _read(folder: Path, name: str) -> str:
    """Empty where there is no such file, as on other systems than Linux."""
    try:
        with open(f"{folder}/{name}", "rb", buffering=0) as file:
            return file.read().decode(errors="surrogateescape").strip()
    except OSError:
        return ""


def _groups(controller: str) -> list[tuple[Path, int]]:
    """The folder and cgroup version of this process's group, and of each one above it."""
    # A process can be moved to another group, so only the search of the mounts is remembered.
    return _find_groups(controller, PROCESS, _read(PROCESS, "cgroup"))


@lru_cache(4)
def _find_groups(controller: str, process: Path, memberships: str) -> list[tuple[Path, int]]:
    paths = {
        name: Path(path)
        for names, path in re.findall(r"^\d+:([^:\n]*):(.*)$", memberships, re.MULTILINE)
        for name in names.split(",")
    }
    # Version 2 has one tree with no name, for all controllers that version 1 has not taken.
    version, path = (1, paths[controller]) if controller in paths else (2, paths.get(""))
    if path is None:
        return []
    folders: list[Path] = []
    mount = r"^(?:\S+ ){3}(\S+) (\S+) .* - (cgroup2?) \S* (\S+)$"
    for root, top, kind, options in re.findall(mount, _read(process, "mountinfo"), re.MULTILINE):
        if kind == "cgroup2" if version == 2 else controller in options.split(","):
            # A container's mount starts at its own group, not at the root of the tree.
            root, top = _unescaped(root), _unescaped(top)
            if path.is_relative_to(root) and ".." not in path.parts:
                below = path.relative_to(root)
                folders += [top / each for each in (below, *below.parents)]
    return [(folder, version) for folder in dict.fromkeys(folders)]


def _unescaped(text: str) -> Path:
    """The list of mounts gives spaces and backslashes in octal."""
    return Path(re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), text))
