"""Hosts from Kubernetes: a worker in each pod of a StatefulSet. See docs/kubernetes.md."""

from monarch.job.kubernetes._config import KubeConfig
from monarch.job.kubernetes._job import KubernetesJob
from monarch.job.kubernetes._mesh_spec import ImageSpec

__all__ = ["ImageSpec", "KubeConfig", "KubernetesJob"]
