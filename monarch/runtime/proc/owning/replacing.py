"""Holds a replacement back until the hosts that it needs have been found again."""

from collections.abc import Callable
from typing import TypeVar

from monarch.runtime.proc.future import Future, Promise, all_done, on_done, raising
from monarch.runtime.proc.owning.ownership import Owned

T = TypeVar("T")


def once_hosts_are_found(
    mesh: Owned, hosts_to_find: Callable[[], list[str]], replace: Callable[[], Future[T]]
) -> Future[T]:
    """Calls `replace`, under the lock: at once if no host is in doubt, and else later."""
    assert mesh.mailbox.is_locked()
    if not hosts_to_find():
        return replace()
    owned, backend = mesh.proc.owned, mesh.proc.backend
    result: Promise[T] = Promise(backend, f"the hosts of {mesh} to come back")
    found: set[str] = set()

    def go_on(searches: dict[str, Future[None]]) -> None:
        try:
            for host, search in searches.items():
                search.get()
                found.add(owned.latest(host))
            # More ranks and hosts may have been lost meanwhile.
            hosts = [host for host in hosts_to_find() if host not in found or owned.is_lost(host)]
            if hosts:
                begun = {host: search_for(host) for host in hosts}
                on_done(all_done(backend, result, list(begun.values())), lambda: go_on(begun))
            else:
                replaced = replace()
                on_done(replaced, lambda: result.resolve(replaced.get))
        except Exception as error:
            result.resolve(raising(error))

    def search_for(host: str) -> Future[None]:
        find_again = owned.hosts[host].find_again
        assert find_again is not None
        return find_again(host)

    go_on({})
    return result
