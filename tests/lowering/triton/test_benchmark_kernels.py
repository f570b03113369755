"""What the benchmark's models become for a GPU, at their real shapes, with one layer."""

import importlib
import json
import re
from collections import Counter
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import torch
from dependent_launch import check_chain
from offline import compile_launch, resources

import meshloom as ml
from meshloom.core.dtypes import DType
from meshloom.core.executable import Collective, Launch
from meshloom.core.gpus import GPUS
from meshloom.core.sizes import evaluate
from meshloom.core.targets import Target
from meshloom.driver.building import build_executable
from meshloom.driver.options import CompileOptions, silent
from meshloom.frontends import huggingface
from meshloom.llm.residual_stream import narrow_residual_stream

pytestmark = pytest.mark.xdist_group("benchmark kernels")

# A shape, the batch, and the new tokens.
DECODES = [("135m", 1, 1), ("1b", 1, 1), ("8b", 1, 1)]
BATCH, PREFILL, ENCODER = ("1b", 16, 1), ("8b", 1, 2048), ("bert", 32, 128)
ALL = [*DECODES, BATCH, PREFILL, ENCODER]
# Each of these has spilled.
OTHERS = [("135m", 1, 512), ("1b", 4, 1), ("1b", 64, 1)]


def over(workloads):
    return pytest.mark.parametrize("work", workloads, ids=lambda work: "{} {}x{}".format(*work))


@cache
def exported(work, layers):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")
        models = importlib.import_module("models")
    name, batch, length = work
    shape = replace(models.SHAPES[name], layers=layers)
    with torch.device("meta"):
        tokens = torch.zeros(batch, length, dtype=torch.int64)
        if name == "bert":
            model, inputs = models.Encoder(shape, length), (tokens,)
        else:
            model = models.Decoder(shape, batch, max(length, 1024))
            inputs = tokens, torch.arange(length)
    return torch.export.export(model.eval().bfloat16(), inputs), model.SHARDED


@cache
def built(work, arch="sm_90", layers=1, workers=1, precision=None):
    program, shard = exported(work, layers)
    options = {"mesh": ml.Mesh(tp=workers), "shard": shard} if workers > 1 else {}
    return build_executable(ml.trace(program, **options), Target.named("cuda", arch), precision)


@cache
def compiled(work, arch="sm_90"):
    """Each launch's kernel, with what Triton made of it."""
    executable = built(work, arch)
    return {step.kernel: compile_launch(executable, step) for step in executable.steps}


def matmuls(work, arch="sm_90"):
    """The launches of a layer's four matmuls and its attention, and of the logits."""
    found = {k: code for k, code in compiled(work, arch).items() if k.flops > 1 << 19}
    assert len(found) == (5 if work is ENCODER else 6)
    return found


def large_matmuls(work, arch="sm_90"):
    """A prefill's logits are for one token."""
    return dict(list(matmuls(work, arch).items())[:5])


@over(ALL + OTHERS)
def test_kernels_fit_the_card_and_do_not_spill(work):
    for kernel, code in compiled(work).items():
        assert code.metadata.shared <= GPUS["sm_90"].shared_memory, kernel.name
        assert resources(code)[1] == 0, kernel.name


@over(DECODES)
def test_decoding_loads_16_bytes_at_a_time(work):
    for kernel, code in matmuls(work).items():
        loads = re.findall(r"ld\.global\S*", code.asm["ptx"])
        assert any(load.endswith("v4.b32") for load in loads), kernel.name
        # The weights are what a program reads once.
        weights = {load[-6:] for load in loads if "evict_first" in load}
        assert weights == (set() if "attention" in kernel.name else {"v4.b32"}), kernel.name


def test_a_batch_stages_16_bytes_at_a_time_for_the_tensor_cores():
    for kernel, code in matmuls(BATCH).items():
        sizes = re.findall(r"cp\.async\.c[ag]\.shared\.global .*?\], (\w+)", code.asm["ptx"])
        assert set(sizes) == {"0x10"} and "mma" in code.asm["ptx"], kernel.name


@over([PREFILL, ENCODER])
def test_large_matmuls_use_wgmma_descriptors_and_persistent_tiles(work):
    for kernel, code in large_matmuls(work).items():
        assert "wgmma.mma_async" in code.asm["ptx"], kernel.name
        assert "cp.async.bulk.tensor" in code.asm["ptx"], kernel.name
        assert "attention" in kernel.name or kernel.programs == GPUS["sm_90"].processors


def chain(work):
    texts = {kernel.name: code.asm["ptx"] for kernel, code in compiled(work).items()}
    return check_chain(built(work), texts)


@over(ALL)
def test_every_launch_is_dependent_and_touches_nothing_unsettled_before_it_waits(work):
    assert len(chain(work)) == len(built(work).steps)
    assert all(code.metadata.launch_pdl for code in compiled(work).values())


@over(DECODES)
def test_decoding_asks_for_its_first_weights_and_keys_before_it_waits(work):
    executable = built(work)
    weights, cache = ({each.tensor for each in x} for x in (executable.weights, executable.states))
    for launch, accesses in chain(work):
        early = {launch.tensors[position] for position in accesses.early}
        if launch.kernel in matmuls(work):
            assert early >= cache if "attention" in launch.kernel.name else early & weights


def test_decoding_takes_about_the_registers_of_hand_written_kernels():
    """Those of a GEMV of the same tiles for each role, and of attention, under Triton 3.9."""
    by_hand = (64, 92, 64, 95, 136, 96)
    for (kernel, code), registers in zip(matmuls(DECODES[1]).items(), by_hand, strict=True):
        assert resources(code)[0] <= 1.1 * registers, kernel.name


@pytest.mark.parametrize("workers", [1, 2])
@over(DECODES)
def test_a_decoder_layer_takes_six_launches_and_two_all_reduces(work, workers):
    one, two = (built(work, layers=layers, workers=workers).steps for layers in (1, 2))

    def kinds(steps):
        return Counter(s.kind if isinstance(s, Collective) else Launch for s in steps)

    assert kinds(two) - kinds(one) == Counter({Launch: 6, "all_reduce": 2 * (workers > 1)})


@pytest.mark.parametrize(("weights", "group"), [("int8", None), ("fp8", 64)])
def test_quantised_weights_keep_a_layer_at_six_launches(weights, group):
    precision = ml.Precision("bf16", weights=weights, group_size=group)
    one, two = (built(DECODES[0], layers=n, workers=2, precision=precision).steps for n in (1, 2))
    assert Counter(map(type, two)) - Counter(map(type, one)) == {Launch: 6, Collective: 2}


@pytest.mark.parametrize(
    ("arch", "form", "dot"), [("sm_80", "ptx", "mma.sync"), ("gfx942", "amdgcn", "v_mfma")]
)
@over([DECODES[0], BATCH, PREFILL])
def test_other_cards_get_plain_forms(work, arch, form, dot):
    for kernel, code in compiled(work, arch).items():
        assert not kernel.dependent and not kernel.descriptors, kernel.name
        assert code.metadata.shared <= GPUS[arch].shared_memory, kernel.name
    if work is PREFILL:
        assert all(dot in code.asm[form] for code in large_matmuls(work, arch).values())


def step_of_one_token(folder, **form):
    """The executable of a language model of the 1B shape, and the launches that one token makes."""
    config = {"model_type": "llama", "dtype": "bfloat16", "vocab_size": 128256}
    config |= {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 1}
    config |= {"num_attention_heads": 32, "num_key_value_heads": 8}
    (folder / "config.json").write_text(json.dumps(config))
    model = huggingface.CausalModel.read(huggingface.locate_config(str(folder), silent), None)
    step = huggingface.import_decoder(model, 1024, DType.BF16, **form)
    code = CompileOptions(target="cuda", precision="bf16").code()
    narrow_residual_stream(step.module, model, code)
    executable = build_executable(step.module, Target.named("cuda"), code.precision)
    sizes = {name: int("top_" not in str(name)) for name in executable.symbols}
    made = [
        launch
        for launch in executable.steps
        if min(evaluate(n, sizes) for n in (launch.kernel.programs - 1, *launch.kernel.conditions))
        >= 0
    ]
    return executable, made, sizes


@pytest.mark.parametrize(
    ("form", "choosing"),
    [({}, 3), ({"slots": 4, "pages": 256, "sampling": True, "scoring": True}, 7)],
    ids=["generate", "server"],
)
def test_generation_decodes_with_the_benchmarks_kernels(tmp_path, form, choosing):
    """Its further launches choose the token, and come after the logits."""
    executable, made, sizes = step_of_one_token(tmp_path, **form)
    timed = compiled(DECODES[1])
    assert len(made) == len(timed) + choosing
    codes = [compile_launch(executable, launch) for launch in made]
    for launch, ours, (kernel, theirs) in zip(made, codes, timed.items(), strict=False):
        # The first GEMV has a program for each small thing that has joined it.
        assert 0 <= evaluate(launch.kernel.programs, sizes) - kernel.programs <= 6, kernel.name
        if "attention" in kernel.name:
            assert resources(ours)[0] * 128 * kernel.programs <= GPUS["sm_90"].processors << 16
        else:
            # An f32 operand would take more shared memory, and a norm that is not folded less.
            assert ours.metadata.shared == theirs.metadata.shared, kernel.name
            assert resources(ours)[0] <= resources(theirs)[0] + 8, kernel.name
    assert not any(resources(code)[1] for code in codes)
    texts = {launch.kernel.name: code.asm["ptx"] for launch, code in zip(made, codes, strict=True)}
    cache = {state.tensor for state in executable.states}
    attention, accesses = check_chain(executable, texts, sizes)[1]
    assert cache <= {attention.tensors[position] for position in accesses.early}
    # No program is left to go through the vocabulary alone.
    assert all(evaluate(launch.kernel.programs, sizes) >= 32 for launch in made[:-1])
