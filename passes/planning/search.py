"""Finding the best plan: exactly along one mesh axis, and for several by taking them in turn."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeAlias

from meshloom.core.layout import Layout
from meshloom.core.memory import over_limit
from meshloom.core.placement import Entry, Partial, R, Shard
from meshloom.passes.planning.cost_model import Cost, CostModel
from meshloom.passes.planning.holdings import Holdings
from meshloom.passes.planning.solver import Budget, End, SharedValue, solve
from meshloom.passes.planning.space import Choice, Flow, GroupPort, Option, Plan, Space
from meshloom.passes.planning.spreading import large_size, spreading_axes

_Options: TypeAlias = list[list[Choice]]
"""For each site, the choices that differ along the mesh axis that is being planned."""

_NANOSECONDS = 1e9
"""The solver's tolerances are absolute, and suit prices from about 1 upward."""

_SWEEPS = 3

_WEIGHT_SURCHARGE = 3
"""In latencies. A weight that is gathered lies whole in the arena, so that must clearly pay."""


def _with(choice: Choice, axis: int, option: Option) -> Choice:
    return (*choice[:axis], option, *choice[axis + 1 :])


def _overlap(option: Option, other: Option) -> bool:
    """Two mesh axes may share an op's strategy, or else must shard different dimensions."""
    pairs = zip(option, other, strict=True)
    return option != other and any(isinstance(a, Shard) and a == b for a, b in pairs)


@dataclass
class Search:
    """`banned` has each site, mesh axis and option for which propagation found no cut."""

    space: Space
    model: CostModel
    limit: int | None
    banned: set[tuple[int, int, Option]] = field(default_factory=set)

    @cached_property
    def holdings(self) -> Holdings:
        return Holdings(self.space, self.model)

    def best(self) -> Plan:
        plan: Plan = [tuple(each[0] for each in site.kind.options) for site in self.space.sites]
        spread: dict[int, set[int]] = {axis: set() for axis in spreading_axes(self.space)}
        order = [*spread, *(axis for axis in self.space.axes if axis not in spread)]
        if self.limit is not None:
            plan, spread = self._fitting(plan), {}
        for axis in spread:
            plan, spread[axis] = self._spread(plan, axis)
        for _ in range(_SWEEPS if len(order) > 1 else 1):
            before = plan
            for axis in order:
                plan = self._fastest(plan, axis, spread.get(axis, set()))
            if plan == before:
                break
        return plan

    def cost(self, plan: Plan) -> Cost:
        cost = Cost()
        for number, choice in enumerate(plan):
            cost += self._running(number, choice) * len(self.space.sites[number].members)
        for (source, readers), count in self.space.flows.items():
            given = self.space.layout(source, plan[source.site])
            for wanted in dict.fromkeys(self.space.layout(p, plan[p.site]) for p in readers):
                cost += self._moving(source, given, wanted) * count
        return cost

    def _running(self, site: int, choice: Choice) -> Cost:
        work = self.space.sites[site].kind.work
        return self.model.op(work, self.space.layouts(site, choice)) if work else Cost()

    def _moving(self, port: GroupPort, given: Layout, wanted: Layout) -> Cost:
        dtype = self.space.sites[port.site].kind.specs[port.position].dtype
        return self.model.reshard(given, wanted, dtype)

    def _dividing(self, site: int, choices: Sequence[Choice]) -> list[Choice]:
        """Those that leave a worker not much more of a weight than the best does."""
        shares = [self.holdings.share(site, choice) for choice in choices]
        return [c for c, part in zip(choices, shares, strict=True) if part <= 1.5 * min(shares)]

    def _spread(self, plan: Plan, axis: int) -> tuple[Plan, set[int]]:
        """Divides each group of weights that is worth its collectives, and says which matter."""
        sites, options = self.space.sites, self._options(plan, axis)
        large = large_size(self.space)
        dividing = {
            n: self._dividing(n, options[n]) for n, s in enumerate(sites) if s.kind.automatic
        }

        def left_whole(site: int, choice: Choice) -> float:
            if site not in dividing or choice in dividing[site]:
                return 0
            # On a tie, the collective is saved.
            return 0.999 * len(sites[site].members) * sites[site].nbytes / large

        plan = self._solve(plan, axis, options, lambda cost: cost.collectives, left_whole) or plan
        # Far smaller weights were sharded only because that was free, which time may overrule.
        divided = (n for n in dividing if isinstance(plan[n][axis][-1], Shard))
        return plan, {n for n in divided if sites[n].nbytes >= large / 4}

    def _fitting(self, plan: Plan) -> Plan:
        """A plan within the limit, from which to look for faster ones, or else the tightest.

        Only weights and state are certain enough to refuse it for.
        """
        assert self.limit is not None

        def held(site: int, choice: Choice) -> int:
            count = max(self.space.sites[site].held.values(), default=0)
            return count * self.holdings.of_member(site, choice)

        for axis in self.space.axes if len(self.space.axes) > 1 else ():
            plan, _ = self._spread(plan, axis)
        for axis in self.space.axes:
            if self.holdings.of_plan(plan) + self.holdings.arena(plan) > self.limit:
                options = self._options(plan, axis)
                plan = self._solve(plan, axis, options, _slightly, held, peak_price=1) or plan
        if (needed := self.holdings.of_plan(plan)) > self.limit and not self.holdings.arena_scale:
            if self.holdings.gather_uneven_weights():
                return self._fitting(plan)
            raise over_limit(
                needed,
                self.limit,
                "in the tightest plan",
                "weights and state alone",
                "use more workers, a lower precision or fewer fixed placements",
            )
        return plan

    def _fastest(self, plan: Plan, axis: int, spread: set[int]) -> Plan:
        options = self._options(plan, axis)
        for site in spread:
            options[site] = self._dividing(site, options[site])
        budgets = [] if self.limit is None else self.holdings.budgets(options, self.limit)
        found = self._solve(plan, axis, options, lambda c: c.seconds * _NANOSECONDS, None, budgets)
        return found or plan

    def _options(self, plan: Plan, axis: int) -> _Options:
        found = []
        for number, (site, choice) in enumerate(zip(self.space.sites, plan, strict=True)):
            others = {option for n, option in enumerate(choice) if n != axis}
            first, *rest = site.kind.options[axis]
            allowed = (
                option
                for option in rest
                if (number, axis, option) not in self.banned
                and not any(_overlap(option, other) for other in others)
            )
            found.append([_with(choice, axis, option) for option in (first, *allowed)])
        return found

    def _solve(
        self,
        plan: Plan,
        axis: int,
        options: _Options,
        price: Callable[[Cost], float],
        extra: Callable[[int, Choice], float] | None = None,
        budgets: Sequence[Budget] = (),
        peak_price: float = 0.0,
    ) -> Plan | None:
        prices = [
            [
                price(self._running(n, choice)) * len(site.members)
                + (extra(n, choice) if extra else 0)
                for choice in options[n]
            ]
            for n, site in enumerate(self.space.sites)
        ]
        links = [self._link(flow, axis, options, price) for flow in self.space.flows]
        picks = solve(prices, links, budgets, peak_price)
        return None if picks is None else [options[n][pick] for n, pick in enumerate(picks)]

    def _link(
        self, flow: Flow, axis: int, options: _Options, price: Callable[[Cost], float]
    ) -> SharedValue[Layout]:
        def end(port: GroupPort) -> End[Layout]:
            return End(port.site, [self.space.layout(port, c) for c in options[port.site]])

        def allows(port: GroupPort, given: Entry, wanted: Entry) -> bool:
            kind = self.space.sites[port.site].kind
            if (
                flow.source.site in self.holdings.gathered
                and isinstance(wanted, Shard)
                and kind.work
            ):
                return False
            if given == wanted or port.position in kind.rigid:
                return given == wanted
            return not isinstance(wanted, Partial) or kind.is_given or (kind.joins and given == R)

        source, readers, prices = end(flow.source), [], {}
        for port in flow.readers:
            reader = end(port)
            changes = [
                (given, wanted)
                for given in dict.fromkeys(source.states)
                for wanted in dict.fromkeys(reader.states)
                if allows(port, given.placement[axis], wanted.placement[axis])
            ]
            readers.append((reader, set(changes)))
            for change in changes:
                cost = self._moving(flow.source, *change)
                if self.space.sites[flow.source.site].kind.from_weights:
                    cost += Cost(0, _WEIGHT_SURCHARGE * self.model.rates.latency) * cost.collectives
                prices[change] = price(cost) * self.space.flows[flow]
        changes = list(prices) if self.holdings.arena_scale else []
        sizes = {change: self.holdings.arena_for(flow.source, *change) for change in changes}
        return SharedValue(source, readers, prices, sizes)


def _slightly(cost: Cost) -> float:
    """A price for collectives that only settles ties between counts of bytes."""
    return cost.collectives * 1e-4
