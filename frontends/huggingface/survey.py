"""Finding out what a model carries from step to step, by running its code without values."""

import operator
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from inspect import signature
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn
from transformers import AttentionMaskInterface

from meshloom.core.errors import ModelError
from meshloom.frontends.failures import quiet, summary
from meshloom.frontends.huggingface.attention import is_causal
from meshloom.frontends.huggingface.cache import StepCache, Unknown, is_index
from meshloom.frontends.huggingface.calling import crossed_with, logits_of
from meshloom.frontends.huggingface.crossing import Crossed
from meshloom.frontends.huggingface.form import Form
from meshloom.frontends.huggingface.stand_ins import rotary
from meshloom.frontends.huggingface.stand_ins.adapting import exportable
from meshloom.frontends.huggingface.stand_ins.own_state import OwnState
from meshloom.frontends.huggingface.stand_ins.recurrent import OwnRecurrence
from meshloom.frontends.huggingface.traces import Route, Tracer
from meshloom.frontends.huggingface.windows import windows_of

_EARLIER, _SOURCE = 3, 7
_FIRST_LENGTH, _ENDLESS = 1_000_003, 1 << 62
# An indexer picks a fixed number of keys, so it needs to see that many.
_LEAST_LATENT, _LEAST_INDEXED = 256, 4096


class Sequence(NamedTuple):
    """A tensor that grows by `[heads, width]` with each token, of which attention reads only the
    last `window`.
    """

    heads: int
    width: int
    window: int | None = None


@dataclass
class Survey:
    """`states` has each recurrent state of one row, and `used` the weights that text needs.

    `repeats` has the path of each layer that does what an earlier one does, with that one's.
    `owned` has each layer's sequences and states, and `crossed` what an encoder gives for a source.
    Unless it `scans`, the model updates a state by code of its own.
    `own` has the states that it keeps outside transformers' cache.
    """

    form: Form = field(default_factory=Form)
    sequences: dict[str, Sequence] = field(default_factory=dict)
    states: dict[str, Tensor] = field(default_factory=dict)
    used: set[str] = field(default_factory=set)
    vocabulary: int = 0
    repeats: dict[str, str] = field(default_factory=dict)
    owned: dict[str, list[str]] = field(default_factory=dict)
    crossed: Crossed | None = None
    scans: bool = True
    own: OwnState | None = None

    def kind_of(self, name: str) -> object:
        """Of a sequence or a state: all but its values."""
        return self.sequences.get(name) or (self.states[name].shape, self.states[name].dtype)


def survey(
    model: nn.Module, computed: Mapping[str, Tensor], source: tuple[int, ...] | None = None
) -> Survey:
    """Fixed shapes if the model's code goes through with them, and else keys that grow.

    `computed` are the values of its constant buffers, and `source` is that of its `Form`.
    """
    try:
        try:
            return _in_either_form(model, computed, Survey(Form(source=source)))
        except Exception:
            if source is not None or (own := _own_state(model)) is None:
                raise
        return _in_either_form(model, computed, Survey(own=own))
    except Exception as error:
        raise ModelError(f"{type(model).__name__} is not supported: {_cause(error)}") from error


def _in_either_form(model: nn.Module, computed: Mapping[str, Tensor], start: Survey) -> Survey:
    if start.form.source is None:
        with suppress(Exception):
            if "position_ids" in signature(model.forward).parameters:
                _check_positions(model, start)
            if start.own and not _takes_several(model, _fresh(start), None, (2, 1)):
                raise ModelError("its code for one token mixes the rows of a batch")
            return _survey(model, computed, None, start)
    return _survey(model, computed, _EARLIER, start)


def _fresh(start: Survey) -> Survey:
    return Survey(start.form, states=dict(start.own.states if start.own else {}), own=start.own)


def _own_state(model: nn.Module) -> OwnState | None:
    ids, needs_own = torch.zeros((1, 1), dtype=torch.int64, device="meta"), False
    for takes_cache in True, False:
        own, cache = OwnState(), _Recorder(Survey(), ids[0], 0)
        try:
            with _without_values(model):
                logits_of(model, ids, cache, call=partial(own.find, takes_cache))
        except Exception as error:
            if own.held or needs_own:
                raise
            needs_own = _Recorder.__name__ in str(error)
        if own.states:
            return own
    return None


def _takes_several(
    model: nn.Module, found: Survey, past: int | None, shape: tuple[int, int]
) -> bool:
    """Whether, from a state, its code goes the same way for these rows and tokens as for one."""
    one, two = Route(model), Route(model)
    with suppress(Exception):
        for (rows, tokens), route in ((1, 1), one), (shape, two):
            with route:
                _run(model, replace(found, sequences={}), past, tokens, rows)
        return one.places == two.places
    return False


def _check_positions(model: nn.Module, start: Survey) -> None:
    """Raises unless its `position_ids` are the tokens' indices. If it is given none, such a model
    adds the number of earlier tokens to a range, or needs none.
    """

    class Counted(BaseException):
        pass

    class Earlier(Unknown):
        def __radd__(self, other: object) -> Any:
            if isinstance(other, Tensor) and other.dim() == 1:
                raise Counted
            return NotImplemented

    ids = torch.zeros((1, 1), dtype=torch.int64, device="meta")
    cache = _Recorder(_fresh(start), ids[0], None)
    counting = patch.object(cache, "get_seq_length", lambda *_: Earlier())
    with suppress(Counted), counting, _without_values(model):
        logits_of(
            model, ids, cache, gives_positions=False, call=start.own.step if start.own else None
        )


def _cause(error: Exception) -> str:
    if isinstance(error, ModelError):
        return str(error)
    if any(kind.__name__ in str(error) for kind in (_Recorder, SimpleNamespace)):
        return "it needs a cache of a class of its own"
    if "meta" in str(error).lower() or "data-independent" in str(error):
        return "its control flow or a shape depends on the values in a tensor"
    return f"its code fails on a step of text: {summary(error)}"


def _survey(
    model: nn.Module,
    computed: Mapping[str, Tensor],
    past: int | None,
    start: Survey,
) -> Survey:
    source = start.form.source
    try:
        cache = _run(model, found := _fresh(start), past, tokens=1 if start.own else 2)
    except OwnRecurrence:
        _run(model, found := replace(_fresh(start), scans=False), past, tokens=1)
        # With a state to start from, a model goes another way.
        cache = _run(model, found, past, tokens=1)
    if not (found.sequences or found.states):
        raise ModelError("it keeps nothing in transformers' cache, so it cannot go step by step")
    if past is None:
        for name, count in cache.lengths.items():
            if not (windows := cache.windows.get(count)):
                raise ModelError("it attends by code of its own")
            widest = None if None in windows else max(filter(None, windows))
            found.sequences[name] = found.sequences[name]._replace(window=widest)
    else:
        for name, window in windows_of(model, cache.tracer.traces, cache.masks, computed):
            found.sequences[name] = found.sequences[name]._replace(window=window)
    narrowest = min(filter(None, (each.window for each in found.sequences.values())), default=None)
    # An indexer's choice among the keys has sizes that are only simple for one token.
    is_indexed = any(map(is_index, found.sequences))
    is_own = bool(found.own) or not found.scans
    stepwise = is_indexed or (is_own and not _takes_several(model, found, past, (1, 2)))
    least_span = _LEAST_INDEXED if is_indexed else _LEAST_LATENT if cache.reads_all else None
    rescaling = rotary.rescaling(model)
    found.form = Form(past is not None, stepwise, narrowest, *rescaling, source, least_span)
    owners = Counter(name for trace in cache.tracer.traces for name in trace.owned)
    for trace in cache.tracer.traces:
        trace.is_closed &= all(owners[name] == 1 for name in trace.owned)
    for trace, earlier in cache.tracer.repeats():
        kinds = (list(map(found.kind_of, each.owned)) for each in (trace, earlier))
        if operator.eq(*kinds):
            found.repeats[trace.path] = earlier.path
            found.owned |= {trace.path: trace.owned, earlier.path: earlier.owned}
    return found


class _Recorder(StepCache):
    """Each layer gets another number of keys. That tells which of them attention has read,
    whatever the model has made of them on the way, and if it shares them between layers.
    """

    def __init__(self, found: Survey, positions: Tensor, past: int | None, rows: int = 1) -> None:
        super().__init__(positions, _ENDLESS, past)
        self._found, self._layers, self._rows = found, dict[str, int](), rows
        self.tracer = Tracer()
        self.lengths: dict[str, int] = {}
        self.windows: dict[int, set[int | None]] = {}
        self.masks: dict[Tensor, int] = {}
        self._given, self.reads_all = set[Tensor](), False

    def append(self, name: str, new: Tensor) -> Tensor:
        rows, heads, tokens, width = new.shape
        if (rows, tokens) != (self._rows, len(self.positions)):
            raise ModelError("its cache does not have one entry for each token")
        self._found.sequences[name] = Sequence(heads, width)
        own = self._layers.setdefault(name.partition(".")[0], _FIRST_LENGTH + len(self._layers))
        self.lengths[name] = own if self.past is None or is_index(name) else self.past + tokens
        if (trace := self.tracer.current) is not None:
            trace.owned.append(name)
            trace.keys = own
        self._given.add(held := new.new_empty((rows, heads, self.lengths[name], width)))
        return held

    def recall(self, name: str) -> Tensor | None:
        known = self._found.states.get(name)
        if (trace := self.tracer.current) is not None:
            trace.is_closed &= self._found.scans
            trace.owned += [name] * (name not in trace.owned)
        return None if known is None else known.expand(self._rows, *known.shape[1:]).clone()

    def note_keys(self, keys: Tensor, values: Tensor, window: int | None) -> None:
        self.reads_all |= not {keys, values} <= self._given
        if (count := keys.shape[2]) not in self.lengths.values():
            raise ModelError("it attends to other keys than those of its cache")
        self.windows.setdefault(count, set()).add(window)


def _run(
    model: nn.Module, found: Survey, past: int | None, tokens: int, rows: int = 1
) -> _Recorder:
    ids = torch.zeros((rows, tokens), dtype=torch.int64, device="meta")
    cache = _Recorder(found, ids[0], past, rows)
    with _without_values(model), _noting_masks(cache.masks) as masks, cache.tracer.watching(model):
        if (shape := found.form.source) is not None:
            source = torch.empty(1, *shape, device="meta") if shape else ids.new_zeros(1, _SOURCE)
            found.crossed = crossed_with(model, source)
        call = found.own.check if found.own else None
        with _only_causal_layers_append(model, cache):
            logits = logits_of(
                model, ids, cache, crossed=found.crossed, scans=found.scans, call=call
            )
    if masks and not any(masks) and found.sequences:
        raise ModelError("its attention is not causal, so it cannot generate text")
    crossed = found.crossed.tensors.values() if found.crossed and not found.form.source else ()
    if any(each.shape[2] != _SOURCE for each in crossed):
        raise ModelError("its encoder does not give one result for each token")
    if logits.dim() != 3 or len(logits) != rows:
        raise ModelError("it does not give one row of logits for each token")
    held = model.state_dict(keep_vars=True)
    found.used = {name for name, tensor in held.items() if id(tensor) in cache.tracer.tensors}
    found.states, found.vocabulary = cache.states, logits.shape[-1]
    return cache


@contextmanager
def _without_values(model: nn.Module) -> Iterator[None]:
    # While compiling, models leave out the checks that would read values.
    compiling = patch.object(torch.compiler, "_is_compiling_flag", True)
    adapted = exportable(model, drops_cache=False)
    with quiet(), torch.no_grad(), adapted, compiling, _only_the_cache_changes(model):
        yield


@contextmanager
def _noting_masks(windows: dict[Tensor, int]) -> Iterator[list[bool]]:
    """For each mask that the model asks transformers for, whether it is causal. One that hides all
    but a window is added to `windows`.
    """
    kinds: list[bool] = []

    def noted(make: Callable[..., Any], **options: Any) -> Any:
        kinds.append(is_causal(options))
        mask, window = make(**options), options.get("local_size")
        if kinds[-1] and window and isinstance(mask, Tensor):
            windows[mask] = window
        return mask

    makers: dict[str, Any] = AttentionMaskInterface._global_mapping
    with patch.dict(makers, {name: partial(noted, make) for name, make in makers.items()}):
        yield kinds


@contextmanager
def _only_causal_layers_append(model: Any, cache: _Recorder) -> Iterator[None]:
    """Transformers drops a causal mask where it can, and the layer's `is_causal` then decides.
    A config that asks for eager attention keeps the mask, though the model was made without it.
    """

    def watched(forward: Callable[..., Any], *args: Any, **options: Any) -> Any:
        before, result = len(cache.lengths), forward(*args, **options)
        if len(cache.lengths) > before:
            raise ModelError("its attention is not causal, so a prompt cannot go step by step")
        return result

    with ExitStack() as undo:
        for layer in model.modules():
            kind = getattr(getattr(layer, "config", model.config), "_attn_implementation", None)
            if getattr(layer, "is_causal", True) is False and (
                kind == "sdpa" or model._supports_sdpa
            ):
                undo.enter_context(patch.object(layer, "forward", partial(watched, layer.forward)))
        yield


@contextmanager
def _only_the_cache_changes(model: nn.Module) -> Iterator[None]:
    """Leaves the modules' attributes as they were, and refuses a tensor that is kept in one."""
    modules = dict(model.named_modules())
    before = {path: dict(vars(module)) for path, module in modules.items()}
    with ExitStack() as undo:
        for module in modules.values():
            undo.enter_context(patch.dict(vars(module)))
        yield
        for path, module in modules.items():
            for name, value in vars(module).items():
                if isinstance(value, Tensor) and value is not before[path].get(name):
                    raise ModelError(f'it keeps "{path}.{name}" between steps, outside its cache')
