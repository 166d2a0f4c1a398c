"""The default number of threads, on made-up hosts with 64 cores."""

import os

import pytest

from minilow.kernels.device import cores

V2 = "30 23 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1 = (
    "35 30 0:31 / /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset\n"
    "36 30 0:32 {} /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
)
SHELL, LAUNCHER = os.getppid(), os.getppid() + 1


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Set up files, variables and the affinities of the process, its parent and theirs; return the count."""
    monkeypatch.setattr(cores, "ROOT", tmp_path)
    for name in (*cores._LOCAL_RANKS, "SLURM_NODEID"):
        monkeypatch.delenv(name, raising=False)

    def count(files=(), affinities=(64, 64, 64), **variables):
        for name, text in dict(files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        sizes = dict(zip((0, SHELL, LAUNCHER), affinities))
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(sizes[pid])), raising=False)
        return cores.available()

    return count


def version_2(group, limits):
    files = {f"sys/fs/cgroup/{folder}/cpu.max": f"{limit}\n" for folder, limit in limits.items()}
    return {"proc/self/mountinfo": V2, "proc/self/cgroup": f"0::{group}\n", **files}


def version_1(group, limits, top="/"):
    files = {
        "proc/self/mountinfo": V1.format(top),
        "proc/self/cgroup": f"5:cpuset:/\n4:cpu,cpuacct:{group}\n",
    }
    for folder, quota in limits.items():
        files[f"sys/fs/cgroup/cpu,cpuacct/{folder}/cpu.cfs_quota_us"] = f"{quota}\n"
        files[f"sys/fs/cgroup/cpu,cpuacct/{folder}/cpu.cfs_period_us"] = "100000\n"
    return files


@pytest.mark.parametrize(
    "files, expected",
    [
        ({}, 64),
        (version_2("/", {"": "200000 100000"}), 2),
        (version_2("/", {"": "max 100000"}), 64),
        (version_2("/", {"": "25000 50000"}), 1),
        (version_2("/", {"": "9900000 100000"}), 64),
        (version_2("/", {"": "1 0"}), 64),
        (version_2("/a/b/c", {"a": "350000 100000", "a/b": "800000 100000", "a/b/c": "max 100000"}), 3),
        (version_2("/a", {"a": "400000 100000", "other": "100000 100000"}), 4),
        (version_1("/", {"": -1}), 64),
        (version_1("/a/b", {"": -1, "a": 200000, "a/b": -1}), 2),
        (version_1("/docker/x", {"": 200000}, top="/docker/x"), 2),
        (version_1("/docker/x/job", {"": 800000, "job": 300000}, top="/docker/x"), 3),
    ],
)
def test_the_tightest_quota_counts(host, files, expected):
    assert host(files) == expected


@pytest.mark.parametrize(
    "variables, expected",
    [
        *(({name: "4"}, 16) for name in cores._LOCAL_RANKS),
        ({"MPI_LOCALNRANKS": "100"}, 1),
        ({"MPI_LOCALNRANKS": "0", "LOCAL_WORLD_SIZE": "many"}, 64),
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x2),2", "SLURM_NODEID": "1"}, 16),
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x2),2", "SLURM_NODEID": "2"}, 32),
        ({"SLURM_STEP_TASKS_PER_NODE": "1(x3)", "MPI_LOCALNRANKS": "8", "SLURM_NODEID": "2"}, 8),
        ({"SLURM_TASKS_PER_NODE": "8"}, 64),
    ],
)
def test_local_ranks_share_the_cores(host, variables, expected):
    assert host(**variables) == expected


@pytest.mark.parametrize("own, launcher, expected", [(16, 64, 16), (2, 64, 2), (32, 64, 16), (8, 8, 2)])
@pytest.mark.parametrize("through_a_script", [False, True])
def test_bound_ranks_are_not_divided_twice(host, own, launcher, expected, through_a_script):
    script = {f"proc/{SHELL}/environ": "MPI_LOCALNRANKS=4\0", f"proc/{SHELL}/status": f"PPid:\t{LAUNCHER}\n"}
    setting = (script, (own, own, launcher)) if through_a_script else ({}, (own, launcher))
    assert host(*setting, MPI_LOCALNRANKS="4") == expected


def test_local_ranks_share_the_quota_even_when_bound(host):
    assert host(version_2("/", {"": "800000 100000"}), (16, 64), OMPI_COMM_WORLD_LOCAL_SIZE="4") == 2


def test_a_system_without_affinities(host, monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 12)
    monkeypatch.setenv("MPI_LOCALNRANKS", "3")
    assert cores.available() == 4
