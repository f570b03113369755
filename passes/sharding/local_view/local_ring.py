"""Ring attention: a worker's queries meet one shard of the keys at a time."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from meshloom.core.naming import Namer
from meshloom.core.sizes import Shape
from meshloom.dialects.tir.builder import axes_over
from meshloom.dialects.tir.kernel import Block, Kernel, Statement
from meshloom.dialects.tir.terms import Buffer, Term
from meshloom.passes.sharding.accumulators import Accumulators, combined
from meshloom.passes.sharding.bands import narrowed
from meshloom.passes.sharding.division import Division
from meshloom.passes.sharding.halos import Interval, Side
from meshloom.passes.sharding.local_view.local_halo import exchange_rows
from meshloom.passes.sharding.local_view.steps import Compute, LocalStep, computing


def _rows_first(shard: Buffer, dim: int, i: Shape) -> Term:
    return shard[(*i[1 : dim + 1], i[0], *i[dim + 1 :])]


def _rows_back(rows: Buffer, dim: int, i: Shape) -> Term:
    return rows[(i[dim], *i[:dim], *i[dim + 1 :])]


def around_the_ring(
    local: Kernel,
    shards: Sequence[Buffer],
    scratch: Mapping[Buffer, int],
    division: Division,
    axes: Sequence[str],
    name: Namer,
) -> Iterator[LocalStep]:
    """`local` takes all the keys, of which the worker has those in `shards`, one for each operand.

    `scratch` has the buffers with a dimension of keys. Keys that a mask hides are not sent.
    """
    band, worker, workers = division.strategy.band, division.worker, division.workers
    assert band
    held, given = next(iter(division.halos.values())), dict[int, Buffer]()
    visible = band.window.read_by(division.part, workers, worker, worker)
    for position, dim, *_ in division.halos:
        shape = (shard := shards[position]).shape
        rows = (shape[dim], *shape[:dim], *shape[dim + 1 :])
        given[position] = replace(shard, name=name("given"), shape=rows)
        yield Compute.of("pack", given[position], partial(_rows_first, shard, dim))
    dims = {**scratch, **{local.inputs[halo.position]: halo.dim for halo in division.halos}}
    own = Interval.held(held, worker, workers)
    so_far: Buffer | None = None
    body: tuple[Statement, ...] = ()
    for turn in range(workers):
        theirs = Interval.held(held, (worker + workers - turn) % workers, workers)
        keys = theirs & visible if turn else own
        part, renamed = narrowed(local, band, dims, keys), dict[Buffer, Buffer]()
        for position, dim, *_ in division.halos:
            window = part.inputs[position]
            renamed[window] = replace(window, name=name("keys")) if turn else shards[position]
            if turn:
                rows = (keys.length, *given[position].shape[1:])
                taken = replace(window, name=name("taken"), shape=rows)
                yield exchange_rows(given[position], taken, Side(own, keys), axes)
                yield Compute.of("unpack", renamed[window], partial(_rows_back, taken, dim))
        found = Accumulators.of(part.with_buffers(renamed), band.reducing)
        assert found
        packed = replace(found.packed, name=name("part"))
        body = found.in_one_pass().with_buffers({found.packed: packed}).body
        result, joining = packed, tuple[Block, ...]()
        if so_far:
            # Fusion would put off a kernel of its own for this, and so keep every part.
            result, (spatial, i) = replace(packed, name=name("parts")), axes_over(packed.shape)
            joining = (Block(spatial, result[i], combined((so_far, packed), i)),)
        yield Compute(computing([result], body + joining), "attention_part")
        so_far = result
    assert so_far
    last = computing(local.outputs, body, given=[packed])
    yield Compute(last.with_buffers({packed: so_far}))
