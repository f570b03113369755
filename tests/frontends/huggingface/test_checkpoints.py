"""Real checkpoints go in unchanged, and two workers give transformers' results."""

import pytest
import torch
import transformers

import meshloom as ml

pytestmark = pytest.mark.slow

TEXTS = ["A compiler turns one program into another.", "Two workers"]
CHECKPOINTS = {
    "openai-community/gpt2": transformers.AutoModelForCausalLM,
    "sentence-transformers/all-MiniLM-L6-v2": transformers.AutoModel,
    "google-t5/t5-small": transformers.AutoModelForSeq2SeqLM,
    "microsoft/resnet-50": transformers.AutoModelForImageClassification,
}


def inputs_for(name, model):
    if model.main_input_name == "pixel_values":
        coarse = torch.randn(1, 3, 14, 14, generator=torch.Generator().manual_seed(0))
        return {"pixel_values": torch.nn.functional.interpolate(coarse, 224, mode="bilinear")}
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    inputs = dict(tokenizer(TEXTS, padding=True, return_tensors="pt"))
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = inputs["input_ids"][:, :3].clone()
    return inputs


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint_on_two_workers(name):
    model = CHECKPOINTS[name].from_pretrained(name, dtype=torch.float32)
    inputs = inputs_for(name, model)
    with ml.compile(model, inputs, mesh=ml.Mesh(tp=2), shard="auto", target="cpu") as program:
        ours = program(**inputs)
    with torch.no_grad():
        theirs = model(**inputs)
    assert list(ours) == [key for key, value in theirs.items() if isinstance(value, torch.Tensor)]
    for key, value in ours.items():
        scale = theirs[key].abs().max().item()
        torch.testing.assert_close(value, theirs[key], atol=2e-5 * scale, rtol=0)
    assert max(program.report.weight_bytes) < 0.6 * 4 * model.num_parameters()


def test_gpt2_continues_prompts_of_unequal_length():
    name = "openai-community/gpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    options = {"mesh": ml.Mesh(tp=2), "target": "cpu", "sampling": False}
    with ml.compile_generator(name, slots=2, context=32, **options) as generator:
        prompts, pieces = map(generator.tokenizer.encode, TEXTS), list(generator.stream(TEXTS, 6))
    for number, prompt in enumerate(prompts):
        wanted = model.generate(torch.tensor([prompt]), max_new_tokens=6, do_sample=False)
        ours = [piece.token for piece in pieces if piece.prompt == number]
        assert ours == wanted[0, len(prompt) :].tolist()
