"""One step of a causal model over its cache, which serves both prefill and decode."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from itertools import chain, product
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo import config as dynamo_config
from xdsl.dialects import func
from xdsl.rewriter import Rewriter

from meshloom.core.dtypes import DType
from meshloom.core.errors import ModelError
from meshloom.core.sizes import substitute, symbol
from meshloom.dialects.relax.function import REQUIRES, entry_function, parameters, update_signature
from meshloom.dialects.relax.operator import build, producer
from meshloom.dialects.relax.types import SizesAttr, spec_of
from meshloom.frontends.huggingface.cache import StepCache, is_index
from meshloom.frontends.huggingface.calling import crossed_with, logits_of
from meshloom.frontends.huggingface.crossing import Crossed
from meshloom.frontends.huggingface.form import PAGE_SIZE
from meshloom.frontends.huggingface.model import CausalModel
from meshloom.frontends.huggingface.repeats import declare, fill_in, skipping, unlisted
from meshloom.frontends.huggingface.selection import add_selection
from meshloom.frontends.imported import Imported
from meshloom.frontends.pytorch import import_torch

_LEAST_GROWING = 5


def import_decoder(
    model: CausalModel,
    context: int,
    cache_dtype: DType,
    sampling: bool = False,
    slots: int = 1,
    scoring: bool = False,
    pages: int = 0,
) -> Imported:
    """A module from `tokens` [1, seq] and `positions` [seq] to the last token's logits [1, vocab],
    the next token [1, 1] and its position [1]. `add_selection` says what `sampling` adds. With
    `scoring`, a fourth result has the logits of as many last tokens as the input `scored` is long.

    It writes each token's keys and values at its position, in a cache of `context` tokens, and
    attends to the positions up to that one. Weights have the checkpoint's names.

    With several `slots`, each is such a cache. Tokens and positions are then [batch, seq], and a
    third input, `slots` [batch], has each row's slot. With `pages`, only rings and recurrent
    states are a slot's own. Other keys and values lie in so many pages, and a fourth input, `pages`
    [batch, pages of a context], is the page table: it has the page of each `PAGE_SIZE` positions.
    If the model's `Form` has a `least_span`, the table may end once it has all those of the step.

    The model's `Form` may fix `batch` or `seq` at 1, and add two inputs: `past`, whose size is the
    number of earlier tokens, and `length` [batch], that of the prompt which the tokens belong to.

    An encoder-decoder also takes `source` [sources, ...]. The step that opens a sequence has one
    row of it, and caches what cross-attention reads. Later ones have none, and so encode nothing.
    """

    def rename(path: str) -> str:
        head, _, rest = path.partition(".")
        return model.stored.names.get(rest, rest) if head == "model" else path

    form = model.survey.form
    rescales = form.rescales(context)
    # A trace whose example filled the cache would hold only for a full one.
    context = max(context, _LEAST_GROWING) if form.growing else context
    is_batched, least_pages = slots > 1 or pages > 0, form.least_pages(context)
    batch, seq = "batch" if is_batched and not form.growing else 1, 1 if form.stepwise else "seq"
    shapes: dict[str, tuple[int | str, ...]] = {"tokens": (batch, seq), "positions": (seq,)}
    if is_batched:
        shapes |= {"positions": (batch, seq), "slots": (batch,)}
    if pages:
        shapes["pages"] = (batch, "span" if least_pages else -(-context // PAGE_SIZE))
    if form.growing:
        shapes["past"] = ("past",)
    if rescales:
        shapes["length"] = (batch,)
    if form.source is not None:
        shapes["source"] = ("sources", *(form.source or ("source_seq",)))
    if scoring:
        shapes["scored"] = (1 if form.stepwise else "scored",)
    sizes = defaultdict(lambda: 2, span=least_pages + 1)
    examples = {
        name: torch.zeros([sizes[n] if isinstance(n, str) else n for n in shape], dtype=torch.int64)
        for name, shape in shapes.items()
    }
    if form.source:
        examples["source"] = examples["source"].float()
    dynamic = {
        name: {axis: n for axis, n in enumerate(shape) if isinstance(n, str)}
        for name, shape in shapes.items()
    }
    step = _Step(model, slots, pages, context, getattr(torch, cache_dtype.library_name))
    repeats = model.survey.repeats
    # Without its repeated layers, few ops of a trace recur, and caching their shapes only costs.
    uncached = dynamo_config.patch(fake_tensor_cache_enabled=not repeats)
    with uncached, unlisted(model.module, repeats):
        imported = import_torch(step, examples, dynamic, rename=rename)
    function = entry_function(imported.module)
    _check_sizes(function, model, context)
    declare(function, {rename(path): each for path, each in step.named_parameters()})
    fill_in(function, repeats, {path: _counterparts(model, path, imported) for path in repeats})
    _slice_scored_tokens(function)
    add_selection(imported.module, sampling, truncating=sampling)
    weights = {**imported.weights, **model.computed}
    _drop_weights(function, keep={*weights, *model.stored_shapes})
    return replace(imported, weights=weights, aliases=model.stored.aliases)


def _slice_scored_tokens(function: func.FuncOp) -> None:
    """They are traced as a lookup, through which the last norm would not fuse with the logits."""
    scored = symbol("scored")
    for op in list(function.body.block.ops):
        if (take := op.results and producer(op.results[0], "take")) and (
            spec_of(take.inputs[1]).shape == (scored,)
        ):
            tokens, shape = take.inputs[0], spec_of(take.result).shape
            start = spec_of(tokens).shape[1] - scored
            last = build("slice", tokens, shape=shape, axis=1, start=start)
            last.location = take.location
            Rewriter.replace_op(take, last)


def _check_sizes(function: func.FuncOp, model: CausalModel, context: int) -> None:
    """A model that the step could not always serve is refused now, and not at some later token."""
    most, least_pages = model.survey.form.chunk(context), model.survey.form.least_pages(context)
    required = function.attributes.get(REQUIRES)
    for seq, batch in product({1, most or context}, (1, 2)):
        for past in {0, context - seq}:
            sizes = {symbol("seq"): seq, symbol("batch"): batch, symbol("past"): past}
            sizes |= {symbol("sources"): int(not past), symbol("scored"): 1}
            sizes[symbol("span")] = max(least_pages, -((past + seq) // -PAGE_SIZE))
            for size in required.data if isinstance(required, SizesAttr) else ():
                if isinstance(value := substitute(size, sizes), int) and value < 0:
                    raise ModelError(
                        f"{type(model.module).__name__} is not supported with a context of "
                        f"{context}: its code branches on a size, and one step serves only "
                        f"{size} >= 0, for seq tokens after past earlier ones"
                    )


def _counterparts(model: CausalModel, path: str, imported: Imported) -> dict[str, str]:
    """From the weights and state of the layer that this one repeats to its own."""
    found, layer = model.survey, model.module.get_submodule(path)
    earlier = found.repeats[path]

    def weight(name: str) -> str:
        stored = model.stored.names.get(name, name)
        return imported.aliases.get(stored, stored)

    held = chain(layer.named_parameters(), layer.named_buffers())
    weights = {weight(f"{earlier}.{name}"): weight(f"{path}.{name}") for name, _ in held}
    sequences = zip(found.owned[earlier], found.owned[path], strict=True)
    return weights | {f"cache.{old}": f"cache.{new}" for old, new in sequences}


def _drop_weights(function: func.FuncOp, keep: set[str]) -> None:
    """Those that text never reaches, such as an image encoder's."""
    kept = []
    for each in parameters(function):
        if each.role != "weight" or each.name in keep or each.value.uses:
            kept.append(each.attributes)
        else:
            function.body.block.erase_arg(each.value)
    update_signature(function, kept)


def _put(state: Tensor, rows: Tensor, places: Tensor, new: Tensor) -> Tensor:
    """Writes each token of `new` into a row of `state`, at its place along the third dimension."""
    index: Any = rows, None, places
    updated: Tensor = torch.ops.aten.index_put_(state, index, new.transpose(1, 2))
    return updated


class _Paging:
    """The page table is an ordinary index. Fusion moves the lookup into the loads of attention, so
    what `updated` gives is never stored.
    """

    def __init__(self, names: Collection[str], table: Tensor, positions: Tensor) -> None:
        self.names, self._table = names, table
        self._pages, self._places = table.gather(1, positions // PAGE_SIZE), positions % PAGE_SIZE

    def updated(self, state: Tensor, new: Tensor) -> Tensor:
        """From `[pages, heads, PAGE_SIZE, width]` to each row's `[heads, positions, width]`."""
        held = _put(state, self._pages, self._places, new).index_select(0, self._table.flatten())
        return torch.unflatten(held, 0, self._table.shape).transpose(1, 2).flatten(2, 3)


class _Cache(StepCache):
    """Its tensors are the buffers of `held`, each with a row for every slot, or every page."""

    def __init__(
        self,
        held: nn.Module,
        positions: Tensor,
        slots: Tensor | None,
        paging: _Paging | None,
        context: int,
        past: int | None,
    ) -> None:
        super().__init__(positions, context, past)
        self._held, self._slots, self._paging = held, slots, paging

    def append(self, name: str, new: Tensor) -> Tensor:
        state = self._buffer(name)
        stored = new if state.dtype == new.dtype else new.to(state.dtype)
        if self._paging is not None and name in self._paging.names:
            held, is_ring = self._paging.updated(state, stored), False
        else:
            held, is_ring = self._updated_in_slots(state, stored), state.shape[2] < self.context
        if self.past is not None and is_ring:
            # Later tokens stand in for those that have left the window, which the model hides.
            places = torch.arange(self.past + new.shape[2], device=held.device) % state.shape[2]
            held = held.index_select(2, places)
        # An indexer hides what lies beyond the end itself, and then chooses among a fixed number.
        elif self.past is not None and not is_index(name):
            held = held.narrow(2, 0, self.past + new.shape[2])
        elif self._slots is not None and name.endswith(".values"):
            # Beside a longer row, a row weights what lies beyond its end by zero. That is not
            # enough if an earlier sequence in its place has left values there that are not finite.
            is_own = torch.arange(held.shape[2], device=held.device) <= self.positions[:, -1, None]
            held = torch.where(is_own[:, None, :, None], held, 0)
        return held if state.dtype == new.dtype else held.to(new.dtype)

    def recall(self, name: str) -> Tensor:
        """A sequence starts from zeros, whatever was in its slot."""
        state = self._buffer(name)
        rows = state if self._slots is None else state.index_select(0, self._slots)
        return torch.where(self.positions[..., 0].reshape(-1, *[1] * (rows.dim() - 1)) > 0, rows, 0)

    def cross(self, new: Crossed) -> Crossed:
        """Writes the one new row, if there is one. Gives what the slot then holds."""
        held = {}
        for name, given in new.tensors.items():
            state = self._buffer(name.replace(".", ".cross_"))
            sources, count = given.shape[0], given.shape[2]
            _require(count <= state.shape[2])
            rows = torch.arange(sources, device=given.device)[:, None]
            rows = rows if self._slots is None else rows + self._slots
            places = torch.arange(count, device=rows.device).expand(sources, count)
            state = _put(state, rows, places, given.to(state.dtype))
            state = state if self._slots is None else state.index_select(0, self._slots)
            held[name] = state.narrow(2, 0, count).to(given.dtype)
        return Crossed(held, new.width)

    def keep_states(self, names: Collection[str]) -> None:
        for name in [name for name in names if name in self.states]:
            state, value = self._buffer(name), self.states.pop(name)
            slots = torch.arange(1, device=state.device) if self._slots is None else self._slots
            state.index_copy_(0, slots, value.to(state))

    def _updated_in_slots(self, state: Tensor, new: Tensor) -> Tensor:
        capacity = state.shape[2]
        places = self.positions if capacity == self.context else self.positions % capacity
        if self._slots is None:
            return state.index_copy_(2, places, new)
        return _put(state, self._slots[:, None], places, new).index_select(0, self._slots)

    def _buffer(self, name: str) -> Tensor:
        layer, _, own = name.partition(".")
        state: Tensor = getattr(getattr(self._held, layer), own)
        return state


class _Step(nn.Module):
    """With a single cache, its update and attention are one launch."""

    def __init__(
        self, model: CausalModel, slots: int, pages: int, context: int, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self.model, self.cache = model.module, nn.ModuleDict()
        self._context, self._paged = context, set[str]()
        found, self._repeats = model.survey, model.survey.repeats
        self._owned, self._scans = found.owned, found.scans
        self._call = found.own.step if found.own else None
        self._chunk = found.form.chunk(context) or context
        self._least_pages = found.form.least_pages(context)
        for name, (heads, width, window) in found.sequences.items():
            rows, count = slots, found.form.capacity(window, context)
            if pages and count == context:
                rows, count = pages, PAGE_SIZE
                self._paged.add(name)
            self._hold(name, (rows, heads, count, width), dtype)
        for name, state in found.states.items():
            self._hold(name, (slots, *state.shape[1:]), state.dtype)
        for name, given in found.crossed.tensors.items() if found.crossed else ():
            _, heads, count, width = given.shape
            count = count if found.form.source else context
            self._hold(name.replace(".", ".cross_"), (slots, heads, count, width), dtype)

    def _hold(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        layer, _, own = name.partition(".")
        if layer not in self.cache:
            self.cache[layer] = nn.Module()
        self.cache[layer].register_buffer(own, torch.empty(shape, dtype=dtype, device="meta"))

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        slots: Tensor | None = None,
        pages: Tensor | None = None,
        past: Tensor | None = None,
        length: Tensor | None = None,
        source: Tensor | None = None,
        scored: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        batch, count = tokens.shape
        _require(count == positions.shape[-1], count >= 1, count <= self._chunk)
        if slots is not None:
            _require(batch == positions.shape[0], batch == slots.shape[0], batch >= 1)
        if pages is not None:
            _require(batch == pages.shape[0], pages.shape[1] >= self._least_pages)
        if (keep := None if scored is None else scored.shape[0]) is not None:
            _require(keep >= 1, keep <= count)
        if past is not None:
            _require(past.shape[0] + count <= self._context)
            _require(pages is None or past.shape[0] + count <= pages.shape[1] * PAGE_SIZE)
        if length is not None:
            _require(batch == length.shape[0])
            length = torch.maximum(length, positions[..., -1] + 1)
            length = length[0] if slots is None else length[:, None, None]
        earlier = None if past is None else past.shape[0]
        paging = None if pages is None else _Paging(self._paged, pages, positions)
        cache = _Cache(self.cache, positions, slots, paging, self._context, earlier)
        with skipping(self.model, self._repeats, lambda path: cache.keep_states(self._owned[path])):
            crossed = None if source is None else cache.cross(crossed_with(self.model, source))
            logits = logits_of(
                self.model,
                tokens,
                cache,
                length,
                keep,
                crossed=crossed,
                scans=self._scans,
                call=self._call,
            )
        cache.keep_states(cache.states)
        return logits[:, -1] if scored is None else (logits[:, -1], logits)


def _require(*conditions: bool) -> None:
    for condition in conditions:
        torch._check(condition)  # type: ignore[no-untyped-call]
