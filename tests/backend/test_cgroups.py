"""A container's limits on memory and cores, read from made-up cgroup files."""

import numpy as np
import pytest

import gpu_pfi
from gpu_pfi.backend import cgroups
from gpu_pfi.backend.devices import Device

MIB = 1 << 20
MACHINE = 1 << 40
NO_LIMIT_V1 = 9223372036854771712


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Lays out a process in `group`, with a mount that starts at `root`, and groups' files."""
    process, top = tmp_path / "process", tmp_path / "c group"
    process.mkdir()
    monkeypatch.setattr(cgroups, "PROCESS", process)

    def lay_out(version, group, files, root="/"):
        place = str(top).replace(" ", r"\040")
        mounts = ["21 1 8:1 / / rw shared:1 - ext4 /dev/vda rw"]
        if version == 1:
            groups = f"5:cpuset:/\n4:memory:{group}\n3:cpu,cpuacct:{group}\n0::/\n"
            mounts += [
                f"30 21 0:30 / {place}/unified rw - cgroup2 cgroup2 rw",
                f"31 21 0:31 {root} {place} ro master:9 - cgroup cgroup rw,memory",
                f"32 21 0:32 {root} {place} ro - cgroup cgroup rw,cpu,cpuacct",
            ]
        else:
            groups = f"0::{group}\n"
            mounts += [f"30 21 0:30 {root} {place} rw shared:4 - cgroup2 cgroup rw,nsdelegate"]
        (process / "cgroup").write_text(groups)
        (process / "mountinfo").write_text("\n".join(mounts) + "\n")
        for name, content in files.items():
            (top / name).parent.mkdir(parents=True, exist_ok=True)
            (top / name).write_text(f"{content}\n")

    return lay_out


def memory_files(version, folder, limit, used, cached=0, shared=0):
    """`used` includes the page cache and shared memory."""
    if version == 1:
        stat = f"total_cache {cached + shared}\ntotal_active_file {cached // 4}\n"
        stat += f"total_inactive_file {cached - cached // 4}\ninactive_file 0"
        files = {"limit_in_bytes": limit or NO_LIMIT_V1, "usage_in_bytes": used, "stat": stat}
    else:
        stat = f"file {cached + shared}\nshmem {shared}\nactive_file {cached // 4}\n"
        stat += f"inactive_file {cached - cached // 4}"
        files = {"max": limit or "max", "high": "max", "current": used, "stat": stat}
    return {f"{folder}/memory.{name}": content for name, content in files.items()}


def cpu_files(version, folder, quota):
    if version == 2:
        return {f"{folder}/cpu.max": f"{quota or 'max'} 100000"}
    return {f"{folder}/cpu.cfs_quota_us": quota or -1, f"{folder}/cpu.cfs_period_us": 100_000}


@pytest.mark.parametrize("root", ["/", "/pods/one"])
@pytest.mark.parametrize("version", [1, 2])
def test_the_tightest_of_nested_groups_decides(version, root, machine):
    random = np.random.default_rng(0)
    for _ in range(20):
        files, free, cores = {}, [MACHINE], [64]
        for folder in ".", "job", "job/step", "other":
            limit, quota = (int(random.integers(2) * random.integers(400, 900)) for _ in range(2))
            own, cached, shared = random.integers(130, size=3).tolist()
            sizes = limit, own + cached + shared, cached, shared
            files |= memory_files(version, folder, *(MIB * size for size in sizes))
            files |= cpu_files(version, folder, 1000 * quota)
            if folder != "other":
                free += [MIB * (limit - own - shared)] * bool(limit)
                cores += [-(-quota // 100)] * bool(quota)
        machine(version, f"{root.rstrip('/')}/job/step", files, root)
        assert cgroups.memory_within_limits(MACHINE) == min(free)
        assert cgroups.memory_within_limits(MIB) == MIB
        assert cgroups.cores_within_limits(64) == min(cores)
        assert cgroups.cores_within_limits(2) == 2


@pytest.mark.parametrize(("limit", "free"), [(50 * MIB, 40 * MIB), (NO_LIMIT_V1, MACHINE)])
def test_a_limit_above_the_containers_mount(limit, free, machine):
    files = memory_files(1, ".", None, 10 * MIB)
    files["./memory.stat"] += f"\nhierarchical_memory_limit {limit}"
    machine(1, "/pod/container", files, "/pod/container")
    assert cgroups.memory_within_limits(MACHINE) == free


@pytest.mark.parametrize(("used", "free"), [(10, 20), (35, 0)])
def test_the_limit_at_which_a_group_is_slowed(used, free, machine):
    machine(2, "/", memory_files(2, ".", 90 * MIB, used * MIB) | {"memory.high": 30 * MIB})
    assert cgroups.memory_within_limits(MACHINE) == free * MIB


def test_a_process_that_is_moved(machine):
    files = memory_files(2, "a", 90 * MIB, 0) | memory_files(2, "b", 20 * MIB, 0)
    for group, free in ("/a", 90), ("/b", 20):
        machine(2, group, files)
        assert cgroups.memory_within_limits(MACHINE) == free * MIB


@pytest.mark.parametrize("version", [1, 2])
def test_absent_or_unreadable_files_set_no_limit(version, machine):
    assert (cgroups.memory_within_limits(MACHINE), cgroups.cores_within_limits(8)) == (MACHINE, 8)
    names = memory_files(version, ".", 1, 1) | cpu_files(version, ".", 1)
    machine(version, "/gone", dict.fromkeys(names, "?"))
    assert (cgroups.memory_within_limits(MACHINE), cgroups.cores_within_limits(8)) == (MACHINE, 8)


def test_a_call_keeps_to_the_container(machine):
    machine(2, "/", memory_files(2, ".", 100 * MIB, 60 * MIB, cached=20 * MIB))
    assert Device().free_memory() == 60 * MIB
    X = np.zeros((100_000, 100), np.int8)
    with pytest.raises(ValueError, match=f"{60 * MIB:,} are free"):
        gpu_pfi.permutation_importance(lambda X: X[:, 0], X, X[:, 0], per_row=True)
