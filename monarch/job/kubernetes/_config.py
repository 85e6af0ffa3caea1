"""Which cluster to talk to, and as whom."""

import dataclasses
import importlib
import os
from typing import Any, Self

from monarch._public import public
from monarch.job._cache import StrPath
from monarch.job._errors import JobError
from monarch.job._worker_job import checked_text


def library() -> Any:
    """The official client, which is an extra."""
    try:
        return importlib.import_module("kubernetes")
    except ModuleNotFoundError as error:
        if error.name != "kubernetes":
            raise
        raise JobError(
            "a KubernetesJob needs the package `kubernetes`. Install it, or Monarch's extra of"
            " that name"
        ) from None


@public("monarch.job.kubernetes")
@dataclasses.dataclass(frozen=True)
class KubeConfig:
    """The way to a cluster, for a script that does not run in one of its pods.

    Make one with `from_path` or `from_config`.

    Attributes:
        path: The kubeconfig file, if it came from one.
        context: The context of that file; None means its current one.
        server: The API server's URL, if it came from a `Configuration`.
    """

    path: str | None = None
    context: str | None = None
    server: str | None = None

    _configuration = None  # not a field, since credentials are never saved

    def __post_init__(self) -> None:
        if (self.path is None) == (self.server is None):
            raise ValueError("make a KubeConfig with from_path() or from_config()")
        for name, value in dataclasses.asdict(self).items():
            if value is not None:
                checked_text(f"a KubeConfig's {name}", value)

    @classmethod
    def from_path(cls, path: StrPath, *, context: str | None = None) -> Self:
        """Returns the way that a kubeconfig file describes. The file is read when it is needed.

        Args:
            path: The file, such as "~/.kube/config", or several in the form of `KUBECONFIG`.
            context: One of its contexts; by default, the current one.
        """
        paths = filter(None, checked_text("path", path).split(os.pathsep))
        if not (whole := os.pathsep.join(os.path.abspath(os.path.expanduser(p)) for p in paths)):
            raise ValueError("the path of a kubeconfig must not be empty")
        return cls(whole, context)

    @classmethod
    def from_config(cls, config: Any) -> Self:
        """Returns the way that the official client has been given.

        Its credentials are not saved with a job, so `monarch exec`, `shell` and `kill` cannot reach
        that job.

        Args:
            config: A `kubernetes.client.Configuration`.
        """
        if not isinstance(config, library().client.Configuration):
            raise TypeError(
                f"config must be a kubernetes.client.Configuration, not a {type(config).__name__}"
            )
        made = cls(server=config.host)
        vars(made)["_configuration"] = config
        return made

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path, self.context, self.server)


def context_of(config: KubeConfig | None) -> str | None:
    """The one that would be used now."""
    if config is None or config.path is None:
        return None
    if config.context is not None:
        return config.context
    kubernetes = library()
    try:
        return str(kubernetes.config.list_kube_config_contexts(config.path)[1]["name"])
    except Exception as error:
        raise _unusable(config.path, error) from None


def load(config: KubeConfig | None, context: str | None) -> Any:
    """A `Configuration` for that cluster. No other is ever tried in its place."""
    kubernetes = library()
    configuration = kubernetes.client.Configuration()
    if config is None:
        try:
            kubernetes.config.load_incluster_config(configuration)
        except kubernetes.config.ConfigException as error:
            raise JobError(
                f"this script does not run in a pod that has a service account ({error})"
                ' From elsewhere, pass kubeconfig=KubeConfig.from_path("~/.kube/config")'
            ) from None
    elif config.path is not None:
        try:
            kubernetes.config.load_kube_config(config.path, context, configuration)
        except Exception as error:
            raise _unusable(config.path, error) from None
    elif (configuration := config._configuration) is None:
        raise JobError(
            f"the credentials for {config.server} came from KubeConfig.from_config(), and are never"
            " saved. Use the job from a script that has them, or make it with from_path()"
        )
    return configuration


def _unusable(path: str, error: Exception) -> JobError:
    if not any(map(os.path.exists, path.split(os.pathsep))):
        return JobError(f"there is no kubeconfig {path}")
    if mark := getattr(error, "problem_mark", None):  # its text quotes the file, secrets and all
        return JobError(f"the kubeconfig {path} is not valid YAML, at line {mark.line + 1}")
    return JobError(f"cannot use the kubeconfig {path}: {error!s:.500}")
