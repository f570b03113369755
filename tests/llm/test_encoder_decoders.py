"""Encoder-decoders, of text and of speech, against transformers' tokens."""

import json

import numpy as np
import pytest
import soundfile
import tiny_llama
import torch
import transformers

import meshloom as ml
from meshloom.llm.openings import DETECTED, opening
from meshloom.tools.meshloom import main

IDS = {"vocab_size": 257, "eos_token_id": 256, "pad_token_id": 1, "decoder_start_token_id": 2}
T5 = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_decoder_layers": 1}
T5 |= {"num_heads": 4, "tie_word_embeddings": False}
BART = {"d_model": 32, "bos_token_id": 0} | {
    f"{side}coder_{key}": n
    for side in ("en", "de")
    for key, n in (("layers", 1), ("attention_heads", 4), ("ffn_dim", 32))
}
PROMPTS = ["A prompt", "x", "And a longer one"]


def randomised(model, folder):
    torch.manual_seed(1)
    for weight in model.parameters():
        weight.data = weight.data + torch.randn_like(weight) * weight.shape[-1] ** -0.5
    model.save_pretrained(folder)
    tiny_llama.tokenizer().save_pretrained(folder)
    return model.eval()


@pytest.mark.parametrize(
    ("model_type", "settings", "options"),
    [("t5", T5, {"mesh": ml.Mesh(tp=2)}), ("bart", BART, {"slots": 2})],
)
def test_text(tmp_path, model_type, settings, options):
    config = transformers.AutoConfig.for_model(model_type, **IDS, **settings)
    theirs = randomised(transformers.AutoModelForSeq2SeqLM.from_config(config), tmp_path)
    with ml.compile_generator(tmp_path, context=24, sampling=False, **options) as ours:
        pieces = list(ours.stream(PROMPTS, 6))
        for number, prompt in enumerate(map(ours.tokenizer.encode, PROMPTS)):
            ids = torch.tensor([prompt])
            wanted = theirs.generate(ids, max_new_tokens=6, do_sample=False)
            assert [p.token for p in pieces if p.prompt == number] == wanted[0, 1:].tolist()
            ours.reset()
            logits = theirs(ids, decoder_input_ids=wanted).logits[0, -1].detach()
            ours.prefill(0, wanted[0, :-1], source=prompt)
            np.testing.assert_allclose(ours.decode({0: wanted[0, -1]})[0], logits, atol=1e-4)
        ours.reset()
        with pytest.raises(ml.Error, match="needs its prompt as `source`"):
            ours.prefill(0, [2])


def test_verify_holds_an_answer_against_transformers(tmp_path):
    randomised(
        transformers.BartForConditionalGeneration(transformers.BartConfig(**IDS, **BART)), tmp_path
    )
    assert main(["verify", str(tmp_path), "--prompt", "Hi!"]) == 0


def test_speech(tmp_path, capsys):
    sizes = {"num_mel_bins": 8, "max_source_positions": 50, "max_target_positions": 16}
    config = transformers.WhisperConfig(**IDS, **BART, **sizes, begin_suppress_tokens=None)
    theirs = transformers.WhisperForConditionalGeneration(config)
    theirs.generation_config = transformers.GenerationConfig(
        **{key: n for key, n in IDS.items() if key != "vocab_size"},
        lang_to_id={"<|en|>": 3, "<|de|>": 4, "<|fr|>": 5},
        forced_decoder_ids=[[1, None], [2, 6]],
        no_timestamps_token_id=255,
    )
    randomised(theirs, tmp_path)
    extractor = transformers.WhisperFeatureExtractor(8, chunk_length=1)
    extractor.save_pretrained(tmp_path)
    samples = np.sin(np.arange(12000) ** 2 / 9e4).astype(np.float32) / 2
    soundfile.write(file := tmp_path / "sound.wav", np.stack([samples] * 2, 1), 16000, "FLOAT")
    features = extractor(samples, sampling_rate=16000, return_tensors="pt").input_features
    wanted = theirs.generate(features, max_new_tokens=6)[0].tolist()
    command = ["generate", str(tmp_path), "--max-new-tokens", "6", "--json"]
    assert main([*command, "--audio", str(file)]) == 0
    assert json.loads(capsys.readouterr().out)["tokens"] == wanted
    soundfile.write(file, np.zeros(9000), 8000)
    for flags, message in [
        (
            ["--audio", str(file)],
            "is 1.125 s long",
        ),
        (["--audio", str(tmp_path / "config.json")], "is no WAV, FLAC, Ogg or MP3 file"),
        (["--prompt", "a"], "a model of speech takes --audio"),
    ]:
        assert main([*command, *flags]) == 1
        assert message in capsys.readouterr().err


def test_an_opening_follows_the_generation_config():
    config = {"decoder_start_token_id": 1, "no_timestamps_token_id": 9}
    assert opening(config | {"forced_decoder_ids": [[1, 9]]}) == [1, 9]
    config |= {"lang_to_id": {"<|de|>": 4}, "task_to_id": {"transcribe": 5, "translate": 6}}
    assert opening(config | {"language": "German"}) == [1, 4, 5, 9]
    assert opening(config | {"task": "translate"}) == [1, DETECTED, 6, 9]


@pytest.mark.slow
def test_flan_t5_translates():
    name, text = "google/flan-t5-small", "Translate to German: The house is wonderful."
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    wanted = transformers.AutoModelForSeq2SeqLM.from_pretrained(name).generate(ids)
    with ml.compile_generator(name, context=64, sampling=False) as ours:
        pieces = list(ours.stream(text))
    assert [piece.token for piece in pieces] == wanted[0, 1:].tolist()
    assert "".join(piece.text for piece in pieces).startswith("Das Haus ist")
