"""How many bytes of weights, state and arena a plan leaves on a worker."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from meshloom.core.layout import Layout
from meshloom.passes.planning.cost_model import CostModel
from meshloom.passes.planning.solver import Budget
from meshloom.passes.planning.space import Choice, GroupPort, Plan, Space


@dataclass
class Holdings:
    """A plan leaves cuts open, so a shard counts as even until propagation has shown otherwise.

    shards: the bytes that it put on the fullest worker, by site and choice.
    gathered: weights that fit only if they are cut evenly, so that no op may read them in shards.
    arena_scale: the bytes of arena for each byte of the plan's largest intermediate. Only fusion
        and scheduling decide that, so it is 0 until a plan has been compiled.
    """

    space: Space
    model: CostModel
    shards: dict[tuple[int, Choice], int] = field(default_factory=dict)
    gathered: set[int] = field(default_factory=set)
    arena_scale: float = 0.0

    def share(self, site: int, choice: Choice) -> float:
        return self.model.share(self.space.layout(GroupPort(site, -1), choice))

    def of_member(self, site: int, choice: Choice) -> int:
        if (site, choice) in self.shards and site not in self.gathered:
            return self.shards[site, choice]
        return self._even(site, choice) if self.space.sites[site].held else 0

    def of_plan(self, plan: Plan) -> int:
        budgets = self.budgets([[choice] for choice in plan], 0)
        return max((budget.used([0] * len(plan)) for budget in budgets), default=0)

    def arena_for(self, source: GroupPort, given: Layout, wanted: Layout) -> int:
        """What the arena would be, if this value and its reshard were the largest."""
        return math.ceil(self.arena_scale * self._intermediate(source, given, wanted))

    def arena(self, plan: Plan) -> int:
        return math.ceil(self.arena_scale * self._largest_intermediate(plan))

    def note_arena(self, plan: Plan, nbytes: int) -> None:
        """Learns from what a plan's arena has turned out to be."""
        self.arena_scale = max(self.arena_scale, nbytes / (self._largest_intermediate(plan) or 1))

    def _intermediate(self, source: GroupPort, given: Layout, wanted: Layout) -> float:
        site = self.space.sites[source.site]
        is_outside = site.is_argument or site.kind.is_given or site.kind.holds or site.kind.returned
        layouts = [given] * (not is_outside) + [wanted] * (wanted != given)
        nbytes = self.model.elements(given.shape) * site.kind.specs[source.position].dtype.itemsize
        return nbytes * sum(map(self.model.share, layouts))

    def _largest_intermediate(self, plan: Plan) -> float:
        def layout(port: GroupPort) -> Layout:
            return self.space.layout(port, plan[port.site])

        ends = ((source, reader) for source, readers in self.space.flows for reader in readers)
        return max((self._intermediate(s, layout(s), layout(r)) for s, r in ends), default=0)

    def budgets(self, options: Sequence[Sequence[Choice]], limit: int) -> list[Budget]:
        """One for each stage of a pipeline, or else one in all."""
        uses: dict[int, dict[int, list[int]]] = defaultdict(dict)
        for number, site in enumerate(self.space.sites):
            for stage, count in site.held.items():
                uses[stage][number] = [count * self.of_member(number, c) for c in options[number]]
        return [Budget(uses[stage], limit) for stage in sorted(uses) or [0]]

    def gather_uneven_weights(self) -> bool:
        """The last resort of a plan that does not fit. Says whether there were any."""
        uneven = {
            site
            for (site, choice), nbytes in self.shards.items()
            if self.space.sites[site].kind.holds == "weight" and nbytes > self._even(site, choice)
        }
        is_new = not uneven <= self.gathered
        self.gathered |= uneven
        return is_new

    def _even(self, site: int, choice: Choice) -> int:
        return round(self.space.sites[site].nbytes * self.share(site, choice))
