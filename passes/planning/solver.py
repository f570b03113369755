"""Picking an option for each of many linked decisions, as an integer program for HiGHS."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

import numpy as np

State = TypeVar("State", bound=Hashable)

_MOST_NODES = 200
"""A limit on time, unlike one on nodes, would make the answer depend on the machine."""


@dataclass(frozen=True)
class End(Generic[State]):
    """A decision, and the state in which each of its options gives or needs a value."""

    decision: int
    states: Sequence[State]


@dataclass(frozen=True)
class SharedValue(Generic[State]):
    """A value. Each reader comes with the changes of state that it allows.

    A change is paid for once, however many readers need it. `sizes` has the room that some
    changes take. Only the largest of all values' counts, as the *peak*.
    """

    source: End[State]
    readers: Sequence[tuple[End[State], Set[tuple[State, State]]]]
    prices: Mapping[tuple[State, State], float]
    sizes: Mapping[tuple[State, State], int] = field(default_factory=dict)

    def size(self, picks: Sequence[int]) -> int:
        given, *wanted = (
            e.states[picks[e.decision]] for e in (self.source, *(end for end, _ in self.readers))
        )
        return max((self.sizes.get((given, state), 0) for state in wanted), default=0)


class Budget(NamedTuple):
    """What each option of some decisions uses, and the most that they and the peak may together."""

    uses: Mapping[int, Sequence[int]]
    limit: int

    def used(self, picks: Sequence[int]) -> int:
        return sum(use[picks[decision]] for decision, use in self.uses.items())


@dataclass
class _Program:
    """Minimises over variables between 0 and 1."""

    prices: list[float] = field(default_factory=list)
    terms: list[tuple[int, int, float]] = field(default_factory=list)
    bounds: list[tuple[float, float]] = field(default_factory=list)

    def variable(self, price: float) -> int:
        self.prices.append(price)
        return len(self.prices) - 1

    def require(self, terms: Iterable[tuple[int, float]], low: float, high: float) -> None:
        self.terms += [(len(self.bounds), variable, factor) for variable, factor in terms]
        self.bounds.append((low, high))

    def link(
        self, link: SharedValue[State], options: Sequence[Sequence[int]], peak: int, largest: int
    ) -> None:
        """A variable for each reader and change of state, whose sums must match both ends.

        The variable `peak` is a share of the `largest` size.
        """
        is_shared = len(link.readers) > 1
        paid = {c: self.variable(price) for c, price in link.prices.items() if price and is_shared}
        for reader, allowed in link.readers:
            changes = {
                change: self.variable(0.0 if is_shared else price)
                for change, price in link.prices.items()
                if change in allowed
            }
            for side, end in enumerate((link.source, reader)):
                sums: dict[State, list[tuple[int, float]]] = defaultdict(list)
                for state, option in zip(end.states, options[end.decision], strict=True):
                    sums[state].append((option, -1))
                for change, variable in changes.items():
                    sums[change[side]].append((variable, 1))
                for terms in sums.values():
                    self.require(terms, 0, 0)
            if room := [
                (v, -link.sizes[c] / largest) for c, v in changes.items() if link.sizes.get(c)
            ]:
                self.require([(peak, 1), *room], 0, np.inf)
            for change in filter(paid.__contains__, changes):
                self.require([(paid[change], 1), (changes[change], -1)], 0, np.inf)

    def solve(self, integers: int, gap: float) -> list[float] | None:
        """The first `integers` variables are 0 or 1. It may miss the optimum by the share `gap`."""
        # Importing SciPy takes longer than most compilations.
        from scipy.optimize import Bounds, LinearConstraint, milp
        from scipy.sparse import csr_array

        rows, columns, factors = np.array(self.terms, np.float64).T
        places = rows.astype(np.int32), columns.astype(np.int32)
        matrix = csr_array((factors, places), shape=(len(self.bounds), len(self.prices)))
        found = milp(
            np.array(self.prices, float),
            integrality=(np.arange(len(self.prices)) < integers).astype(int),
            bounds=Bounds(0, 1),
            constraints=LinearConstraint(matrix, *np.array(self.bounds).T),
            options={"mip_rel_gap": gap, "node_limit": _MOST_NODES},
        )
        return None if found.x is None else list(found.x)


def solve(
    prices: Sequence[Sequence[float]],
    links: Sequence[SharedValue[State]],
    budgets: Sequence[Budget] = (),
    peak_price: float = 0.0,
) -> list[int] | None:
    """The cheapest option of each decision, or None if the links and budgets allow no choice."""
    largest = max((size for link in links for size in link.sizes.values()), default=0)
    # The solver's tolerance lets it pass a large budget by a few bytes. A margin then stops it.
    for margin in (0, 1e-5):
        program = _Program()
        options = [list(map(program.variable, each)) for each in prices]
        for each in options:
            program.require(((option, 1) for option in each), 1, 1)
        peak = program.variable(peak_price * largest)
        for link in links:
            program.link(link, options, peak, largest)
        for uses, limit in budgets:
            pairs = (pair for n, use in uses.items() for pair in zip(options[n], use, strict=True))
            shares = [(option, use / limit) for option, use in (*pairs, (peak, largest))]
            program.require(shares, 0, 1 - margin)
        if (values := program.solve(sum(map(len, options)), 1e-3 if budgets else 1e-7)) is None:
            break
        picks = [int(np.argmax([values[option] for option in each])) for each in options]
        room = max((link.size(picks) for link in links), default=0)
        if all(budget.used(picks) + room <= budget.limit for budget in budgets):
            return picks
    return None
