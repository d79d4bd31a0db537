"""Supervised fine-tuning with TRL. It does not use iterstate.

torchrun --nproc-per-node 2 trl_sft.py FOLDER
"""

import os
import random
import sys

import datasets
import tokenizers
import transformers
from transformers.trainer_utils import get_last_checkpoint
from trl import SFTConfig, SFTTrainer

(folder,) = sys.argv[1:]
os.makedirs(folder, exist_ok=True)
transformers.set_seed(0)

words = [f"word{number}" for number in range(40)]
texts = [" ".join(random.choices(words, k=random.randrange(4, 14))) for _ in range(68)]
vocabulary = {word: index for index, word in enumerate(["[PAD]", "[UNK]", "[EOS]", *words])}
backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
tokenizer = transformers.PreTrainedTokenizerFast(
    tokenizer_object=backend, pad_token="[PAD]", unk_token="[UNK]", eos_token="[EOS]"
)
data = datasets.Dataset.from_dict({"text": texts}).train_test_split(test_size=8, seed=0)

config = transformers.LlamaConfig(
    vocab_size=len(tokenizer),
    hidden_size=16,
    num_hidden_layers=1,
    num_attention_heads=2,
    intermediate_size=32,
    attention_dropout=0.1,
)
args = SFTConfig(
    folder,
    num_train_epochs=3,
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    learning_rate=1e-2,
    eval_strategy="epoch",
    save_steps=2,
    use_cpu=True,
    bf16=False,
    neftune_noise_alpha=5,  # Random noise on the embeddings.
)
trainer = SFTTrainer(
    model=transformers.LlamaForCausalLM(config),
    args=args,
    train_dataset=data["train"],
    eval_dataset=data["test"],
    processing_class=tokenizer,
)
trainer.train(resume_from_checkpoint=get_last_checkpoint(folder))
