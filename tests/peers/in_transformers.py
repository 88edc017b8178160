"""Runs in the peers' environment: reads calls as JSON, and prints their results as JSON."""

import json
import pathlib
import shutil
import sys

import numpy as np
import peft
import torch
import transformers

PEGASUS = {"d_model": 32, "encoder_layers": 2, "decoder_layers": 3, "max_position_embeddings": 128}
PEGASUS |= {f"{stack}_ffn_dim": 48 for stack in ("encoder", "decoder")}
PEGASUS |= {f"{stack}_attention_heads": 4 for stack in ("encoder", "decoder")}
T5 = {"d_model": 32, "d_ff": 48, "d_kv": 6, "num_heads": 3, "num_layers": 2}


def make(path, kind, vocabulary, config, trained_positions=False, weights="safetensors", added=()):
    """Saves a model none of whose weights has its usual first value."""
    torch.manual_seed(0)
    path, staging = pathlib.Path(path), pathlib.Path(f"{path}-vocabulary")
    if kind == "Bart":
        tokenizer = transformers.RobertaTokenizer.from_pretrained(vocabulary)
    else:
        staging.mkdir()
        shutil.copy(vocabulary, staging / "spiece.model")
        family = "T5" if kind.endswith("T5") else "Pegasus"
        tokenizer = getattr(transformers, f"{family}Tokenizer").from_pretrained(staging)
    tokenizer.add_tokens(list(added[:1]), special_tokens=True)
    tokenizer.add_tokens(list(added[1:]))
    sizes = {"vocab_size": len(tokenizer) + 3, "decoder_start_token_id": 2 * (kind == "Bart")}
    sizes |= T5 if kind.endswith("T5") else PEGASUS
    model = transformers.AutoModelForSeq2SeqLM.from_config(
        getattr(transformers, f"{kind}Config")(**sizes | config)
    )
    if kind == "MT5":  # As published, it has an output projection of its own.
        model.lm_head.weight = torch.nn.Parameter(torch.zeros_like(model.lm_head.weight))
    for name, weight in model.state_dict().items():
        if trained_positions or "embed_positions" not in name:
            weight += torch.randn_like(weight) * (0.03 if "shared" in name else 0.15)
    tokenizer.save_pretrained(path)
    model = model.to(torch.bfloat16 if weights.endswith("bfloat16") else torch.float32)
    model.save_pretrained(path, max_shard_size="40KB" if weights == "shards" else "1GB")
    if weights.startswith("pickle"):
        (path / "model.safetensors").unlink()
        is_zip = weights != "pickle_before_zip"
        state = model.state_dict()
        torch.save(state, path / "pytorch_model.bin", _use_new_zipfile_serialization=is_zip)


def resave(path, output):
    transformers.AutoModelForSeq2SeqLM.from_pretrained(path).save_pretrained(output)
    transformers.AutoTokenizer.from_pretrained(path).save_pretrained(output)


def ids(path, texts, max_len):
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    return tokenizer(texts, truncation=True, max_length=max_len).input_ids


def round_trip(path, texts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    return tokenizer.batch_decode(tokenizer(texts).input_ids, skip_special_tokens=True)


def make_adapter(base, path, config, safetensors=True):
    torch.manual_seed(0)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(base)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_2_SEQ_LM", **config))
    for name, weight in model.named_parameters():
        if "lora_B" in name or "modules_to_save" in name:
            weight += torch.randn_like(weight) * 0.1
    model.save_pretrained(path, safe_serialization=safetensors)


def logits(path, inputs, targets, output):
    """Takes ids. Saves the logits of all the target tokens, one after another."""
    path = pathlib.Path(path)
    is_adapter = (path / "adapter_config.json").exists() and not (path / "config.json").exists()
    loader = peft.AutoPeftModelForSeq2SeqLM if is_adapter else transformers.AutoModelForSeq2SeqLM
    model = loader.from_pretrained(str(path), dtype=torch.float32)
    each = (
        model(input_ids=torch.tensor([x]), labels=torch.tensor([y])).logits[0]
        for x, y in zip(inputs, targets, strict=True)
    )
    np.save(output, torch.cat(list(each)).numpy())


def greedy(path, texts, max_input_len, max_decode_len):
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(path, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    batch = tokenizer(
        texts, truncation=True, max_length=max_input_len, padding=True, return_tensors="pt"
    )
    outputs = model.generate(**batch, max_new_tokens=max_decode_len, forced_eos_token_id=None)
    # t5-small's tokenizer would afterwards take away the space before a full stop, which we keep.
    options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
    return tokenizer.batch_decode(outputs, **options)


def generate(path, inputs):
    """Takes ids, and decodes as the directory says."""
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(path)
    return [model.generate(torch.tensor([ids]))[0, 1:].tolist() for ids in inputs]


def first_id_shares(path, ids):
    """Returns the distribution that `generate` draws its first id from."""
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(path)
    options = {"output_scores": True, "return_dict_in_generate": True}
    return model.generate(torch.tensor([ids]), **options).scores[0][0].softmax(0).tolist()


def beam_scores(path, text, of):
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    inputs = tokenizer(text, truncation=True, return_tensors="pt")
    labels = [tokenizer(summary, return_tensors="pt").input_ids for summary in of]
    power = 1 - model.generation_config.length_penalty
    return [-model(**inputs, labels=ids).loss.item() * ids.numel() ** power for ids in labels]


def example(code, path, texts):
    scope = {"path": path, "texts": texts}
    exec(code, scope)
    return scope["summaries"]


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for line in sys.stdin:
        name, arguments = json.loads(line)
        print(json.dumps(globals()[name](**arguments)), flush=True)
