import pytest
from workers.conftest import certificates, own_token, start_worker  # noqa: F401

from cluster.namespaces import Cluster


@pytest.fixture
def cluster():
    """A head and three hosts, with this test on the head's network. Ask for it before a backend."""
    with Cluster(hosts=3) as cluster, cluster.head.entered():
        yield cluster
