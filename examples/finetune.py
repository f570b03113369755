"""Fine-tunes SmolLM2 on a text file over two workers, saves it, and generates from it.

python examples/finetune.py [TEXT_FILE] [--output FOLDER]
"""

import argparse
import subprocess
import sys
from pathlib import Path

import torch
import transformers
from rich.progress import Progress

import meshloom as ml

ROWS, LENGTH = 4, 64


def finetune(name, text, output, steps, rate):
    """Gives the loss of each step."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()
    tokens = torch.tensor(tokenizer.encode(text))
    if len(tokens) < LENGTH:
        sys.exit(f"the text has {len(tokens)} tokens, and a row needs {LENGTH}")
    windows = tokens.unfold(0, LENGTH, 1)

    def batch():
        ids = windows[torch.randint(len(windows), (ROWS,))]
        return {"input_ids": ids, "labels": ids}

    optimizer = torch.optim.AdamW(model.parameters(), rate)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    losses = []
    with Progress() as bars:
        bar = bars.add_task("importing", total=None)
        trainer = ml.compile_training(
            model,
            batch(),
            optimizer=optimizer,
            max_grad_norm=1.0,
            mesh=ml.Mesh(dp=2),
            shard={"input_ids": "S[0]", "labels": "S[0]"},
            progress=lambda phase, n, of: bars.update(
                bar, description=phase, completed=n, total=of
            ),
        )
        with trainer:
            bars.reset(bar, description="training", total=steps)
            for _ in range(steps):
                losses.append(float(trainer.step(**batch())))
                scheduler.step()
                bars.update(bar, description=f"loss {losses[-1]:.3f}", advance=1)
            model.load_state_dict(trainer.state_dict())
    model.save_pretrained(output)
    tokenizer.save_pretrained(output)
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, default=Path(__file__).with_name("tale.txt"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--output", default="finetuned")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--rate", type=float, default=2e-4)
    flags = parser.parse_args()
    torch.manual_seed(0)
    text = flags.text.read_text(encoding="utf-8-sig")
    losses = finetune(flags.model, text, flags.output, flags.steps, flags.rate)
    print("loss:", *(f"{loss:.2f}" for loss in losses), flush=True)
    prompt = " ".join(text.split()[:6])
    command = [Path(sys.executable).with_name("meshloom"), "generate", flags.output]
    subprocess.run([*command, f"--prompt={prompt}", "--max-new-tokens=40"], check=True)
