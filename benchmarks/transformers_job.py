"""The same job, in a script that opens as those of transformers do."""

import logging
import os
from dataclasses import dataclass, field

os.environ["TOKENIZERS_PARALLELISM"] = "false"

import transformers
from job import run
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments
from transformers.utils import check_min_version

check_min_version("4.40.0")
transformers.logging.set_verbosity_error()
logger = logging.getLogger(__name__)
CLASSES = AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments


@dataclass
class ModelArguments:
    name: str = field(default="distilgpt2", metadata={"help": "the model to tune"})


if __name__ == "__main__":
    run()
