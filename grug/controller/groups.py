"""Which of the config's `workers` groups each rank is in. That follows its place and its host in each attempt."""

from itertools import combinations

from grug.config.groups.checks import disagreement, disputes
from grug.config.groups.selection import selectors
from grug.controller.failures import Failure
from grug.controller.state import State
from grug.text import count, hosts_text


def assign(state: State) -> None:
    """Call it once the attempt has its ranks. It fails the attempt if two groups disagree about one."""
    if not (by_name := selectors(state.config)):
        return
    ranks, checked = state.attempt.ranks, set()
    for rank in ranks:
        rank.groups = tuple(
            name
            for name, each in by_name.items()
            if each.has_place(rank.rank, rank.node_rank) and each.has_host(rank.node.host, rank.node.address)
        )
        for pair in combinations(rank.groups, 2):
            if pair not in checked and disputes(state.resolved.environment, pair):
                message = disagreement(state.resolved, pair, f"rank {rank.rank} on {rank.node_name}")
                state.attempt.add_failure(Failure("config", message))
            checked.add(pair)
    # Loading has warned of a group that no placement could fill.
    empty = by_name.keys() - {name for rank in ranks for name in rank.groups}
    empty = {name for name in empty if by_name[name].places(state.config.cluster)}
    hosts = hosts_text(list(dict.fromkeys(rank.node.host for rank in ranks)))
    for name in sorted(empty - state.empty_groups):
        state.warn(f"workers.{name} selects no worker: this attempt has {count(len(ranks), 'rank')}, on {hosts}.")
    state.empty_groups = empty
