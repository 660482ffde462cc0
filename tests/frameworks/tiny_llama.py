"""Writes an untrained chat model, and data to tune it on, into a folder."""

import json
import random
import sys
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

TOP, WORDS = Path(sys.argv[1]), [f"w{number}" for number in range(40)]
vocabulary = {word: n for n, word in enumerate(["<unk>", "<pad>", "<s>", "</s>", *WORDS])}
words = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
special = {"unk_token": "<unk>", "pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
inputs = ["input_ids", "attention_mask"]
tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, model_input_names=inputs, **special)
tokenizer.save_pretrained(TOP / "model")
torch.manual_seed(0)
sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
ids = {"pad_token_id": 1, "bos_token_id": 2, "eos_token_id": 3}
config = LlamaConfig(vocab_size=44, num_attention_heads=2, attention_dropout=0.1, **sizes, **ids)
LlamaForCausalLM(config).save_pretrained(TOP / "model")

random.seed(0)
for name, columns in {
    "sft": ["prompt", "completion"],
    "dpo": ["prompt", "chosen", "rejected"],
    "alpaca": ["instruction", "input", "output"],
}.items():
    (TOP / name).mkdir()
    for split, count in ("train", 40), ("test", 8):
        rows = [
            {
                each: " " + " ".join(random.choices(WORDS, k=random.randint(3, 9)))
                for each in columns
            }
            for _ in range(count)
        ]
        (TOP / name / f"{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
(TOP / "dataset_info.json").write_text('{"alpaca": {"file_name": "alpaca/train.jsonl"}}')
