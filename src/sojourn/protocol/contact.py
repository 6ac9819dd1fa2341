"""Limits where a task can move without the balancer's knowledge, so that `forget` knows which hosts to wait for.

Two hosts can move a task while neither reaches the balancer. If the source is then forgotten, the balancer must not
give the task up while the destination is silent. It cannot wait for every silent host, since some workstations are
always off. The hosts therefore make such a move only if they lost contact with the balancer at about the same time, and
the balancer waits only for hosts that fell silent at about the same time as the forgotten one.
"""

from collections.abc import Iterable, Mapping

from sojourn.model.hosts import Contact

TOGETHER_SECONDS = 10.0
Period = tuple[float, float]  # The earliest and the latest time that a host's last contact can have.


def are_together(one: Contact | None, other: Contact | None) -> bool:
    """Return whether two hosts last heard from the balancer at about the same time. None means not since boot."""
    return bool(one and other and one.term == other.term and abs(one.at - other.at) <= TOGETHER_SECONDS)


def reachable_from(starts: Iterable[str], periods: Mapping[str, Period]) -> set[str]:
    """Return the hosts in `periods` that a task on one of `starts` can have reached by unreported moves."""
    groups, group_end = list[set[str]](), 0.0
    for host, (earliest, latest) in sorted(periods.items(), key=lambda item: item[1]):
        if not groups or earliest > group_end + TOGETHER_SECONDS:
            groups.append(set())
            group_end = latest
        groups[-1].add(host)
        group_end = max(group_end, latest)
    return {host for start in starts for group in groups if start in group for host in group}
