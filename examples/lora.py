"""Fine-tunes LoRA adapters on a text, over a base model whose weights stay in 4 bits. It needs peft and accelerate.

Usage: python examples/lora.py HuggingFaceTB/SmolLM2-135M-Instruct BOOK.txt ADAPTER_FOLDER [--format nvfp4]
"""

import argparse
import math
from pathlib import Path

import peft
import torch
import transformers

import finegemm as fg

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("model", help="a folder, or a name on the Hugging Face hub")
parser.add_argument("text", type=Path)
parser.add_argument("folder", help="for the adapter")
parser.add_argument("--format", default="nvfp4")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--batch", type=int, default=4)
parser.add_argument("--length", type=int, default=256, help="tokens in a sequence")
options = parser.parse_args()

tokenizer = transformers.AutoTokenizer.from_pretrained(options.model, trust_remote_code=False)
tokens = torch.tensor(tokenizer(options.text.read_text(encoding="utf-8"), verbose=False)["input_ids"])
if len(tokens) < 2 * options.length:
    parser.error(f"{options.text} has {len(tokens)} tokens; expected two sequences of {options.length} at least")
sequences = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, options.length, options.length)]
held_out = sequences[::20][: 4 * options.batch]
rest = [sequence for i, sequence in enumerate(sequences) if i % 20]

transformers.set_seed(0)
base = fg.load(options.model, format=options.format, dtype=torch.bfloat16)
model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", lora_alpha=16))
model.print_trainable_parameters()

arguments = transformers.TrainingArguments(
    options.folder,
    max_steps=options.steps,
    per_device_train_batch_size=options.batch,
    per_device_eval_batch_size=options.batch,
    learning_rate=1e-3,
    logging_steps=10,
    save_strategy="no",
    ddp_broadcast_buffers=False,  # the quantised weights are buffers, and never change
    report_to=[],
)
trainer = transformers.Trainer(model, arguments, train_dataset=rest, eval_dataset=held_out)
before = trainer.evaluate()["eval_loss"]
trainer.train()
after = trainer.evaluate()["eval_loss"]
model.save_pretrained(options.folder)
print(f"held-out perplexity: {math.exp(before):.2f} before, {math.exp(after):.2f} after")
