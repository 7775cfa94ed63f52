import os

from pretrain.utils.system import count_available_cpus


def test_count_available_cpus_with_affinity_mask_counts_its_cpus(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {2, 5, 7}, raising=False)
    assert count_available_cpus() == 3


def test_count_available_cpus_without_affinity_support_counts_all_cpus(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    assert count_available_cpus() == 64
