"""How many bytes of weights and state a plan leaves on a worker."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from meshloom.passes.planning.cost_model import CostModel
from meshloom.passes.planning.solver import Budget
from meshloom.passes.planning.space import Choice, GroupPort, Plan, Space


@dataclass
class Holdings:
    """A plan leaves cuts open, so a shard counts as even until propagation has shown otherwise.

    shards: the bytes that it put on the fullest worker, by site and choice.
    gathered: weights that fit only if they are cut evenly, so that no op may read them in shards.
    """

    space: Space
    model: CostModel
    shards: dict[tuple[int, Choice], int] = field(default_factory=dict)
    gathered: set[int] = field(default_factory=set)

    def share(self, site: int, choice: Choice) -> float:
        return self.model.share(self.space.layout(GroupPort(site, -1), choice))

    def of_member(self, site: int, choice: Choice) -> int:
        if (site, choice) in self.shards and site not in self.gathered:
            return self.shards[site, choice]
        return self._even(site, choice) if self.space.sites[site].held else 0

    def of_plan(self, plan: Plan) -> int:
        budgets = self.budgets([[choice] for choice in plan], 0)
        return max((budget.used([0] * len(plan)) for budget in budgets), default=0)

    def budgets(self, options: Sequence[Sequence[Choice]], limit: int) -> list[Budget]:
        """One for each stage of a pipeline, or else one in all."""
        uses: dict[int, dict[int, list[int]]] = defaultdict(dict)
        for number, site in enumerate(self.space.sites):
            for stage, count in site.held.items():
                uses[stage][number] = [count * self.of_member(number, c) for c in options[number]]
        return [Budget(uses[stage], limit) for stage in sorted(uses)]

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
