"""Runs in the peers' environment: reads calls as JSON, and prints their results as JSON."""

import json
import pathlib
import shutil
import sys

import numpy as np
import peft
import tokenizers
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


LLAMA = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "head_dim": 12}
LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}


def make_prompted(path, kind, config, texts, family, settings):
    """Saves a Llama, a Qwen or a T5Gemma, with a tokenizer of that `family` for the texts."""
    torch.manual_seed(0)
    by_bytes, marks = family in ("Qwen2", "GPT2"), ["<|im_start|>", "<|im_end|>", "<|end|>"]
    names = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *marks]
    splits, alphabet = tokenizers.pre_tokenizers, tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trained = tokenizers.Tokenizer(tokenizers.models.BPE())
    trained.pre_tokenizer = splits.ByteLevel(False) if by_bytes else splits.Metaspace()
    spelled = [] if by_bytes else [f"<0x{byte:02X}>" for byte in range(256)]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=450,
        show_progress=False,
        special_tokens=names + spelled,
        initial_alphabet=alphabet * by_bytes,
    )
    trained.train_from_iterator([*texts, ".\n\n" * 99], trainer)
    model = json.loads(trained.to_str())["model"]
    tokenizer = getattr(transformers, f"{family}Tokenizer")(
        vocab=model["vocab"],
        merges=list(map(tuple, model["merges"])),
        extra_special_tokens=names[4:],
        **{f"{name[1:-1]}_token": name for name in names[:4]} | settings,
    )
    sizes = LLAMA | {"vocab_size": len(tokenizer) + 3, "pad_token_id": 0, "bos_token_id": 2}
    sizes |= {"eos_token_id": 1} | config
    if kind == "T5Gemma":
        whole = {name: sizes.get(name, True) for name in ("vocab_size", "tie_word_embeddings")}
        sizes = whole | {"encoder": sizes | {"num_hidden_layers": 2}, "decoder": sizes}
    config = getattr(transformers, f"{kind}Config")(**sizes)
    model = _loader(config).from_config(config)
    for weight in model.parameters():
        weight += torch.randn_like(weight) * 0.15
    tokenizer.save_pretrained(path)
    model.save_pretrained(path)


def _loader(config):
    kind = "Seq2SeqLM" if config.is_encoder_decoder else "CausalLM"
    return getattr(transformers, f"AutoModelFor{kind}")


def _model(path):
    path = pathlib.Path(path)
    if (path / "adapter_config.json").exists() and not (path / "config.json").exists():
        is_causal = peft.PeftConfig.from_pretrained(path).task_type == "CAUSAL_LM"
        loader = peft.AutoPeftModelForCausalLM if is_causal else peft.AutoPeftModelForSeq2SeqLM
        return loader.from_pretrained(str(path), dtype=torch.float32)
    config = transformers.AutoConfig.from_pretrained(path)
    # The default attention has no soft cap.
    eager = {"attn_implementation": "eager"} if config.model_type == "t5gemma" else {}
    return _loader(config).from_pretrained(str(path), dtype=torch.float32, **eager)


def prompts(path, messages, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    chats = [[{"role": "user", "content": message}] for message in messages]
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True, **options).input_ids


def chat(path, message, answer):
    turns = [{"role": "user", "content": message}, {"role": "assistant", "content": answer}]
    return transformers.AutoTokenizer.from_pretrained(path).apply_chat_template(turns).input_ids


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
    model = _model(base)
    task = "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"
    model = peft.get_peft_model(model, peft.LoraConfig(task_type=task, **config))
    for name, weight in model.named_parameters():
        if "lora_B" in name or "modules_to_save" in name:
            weight += torch.randn_like(weight) * 0.1
    model.save_pretrained(path, safe_serialization=safetensors)


def logits(path, inputs, targets, output):
    """Takes ids. Saves the logits of all the target tokens, one after another."""
    model = _model(path)

    def of_example(x, y):
        if model.config.is_encoder_decoder:
            return model(input_ids=torch.tensor([x]), labels=torch.tensor([y])).logits[0]
        return model(input_ids=torch.tensor([x + y])).logits[0, len(x) - 1 : -1]

    np.save(output, torch.cat(list(map(of_example, inputs, targets))).numpy())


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


def generate(path, inputs, **options):
    """Takes ids, and decodes as the directory says."""
    model = _model(path)

    def generated(ids):
        given = torch.tensor([ids])
        output = model.generate(given, attention_mask=torch.ones_like(given), **options)
        return output[0, 1 if model.config.is_encoder_decoder else len(ids) :].tolist()

    return list(map(generated, inputs))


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


def ranking_loss(path, objective, examples, smoothing, output):
    """Returns the summed loss with the default params, and saves its gradient.

    Each target is run alone. An example is its input, targets, ranks and start log-probabilities.
    """
    model, functional = _model(path), torch.nn.functional

    def log_prob(inputs, target, smoothing=0.0):
        if model.config.is_encoder_decoder:
            logits = model(torch.tensor([inputs]), labels=torch.tensor([target])).logits[0]
        else:
            logits = model(torch.tensor([inputs + target])).logits[0, len(inputs) - 1 : -1]
        return -functional.cross_entropy(
            logits, torch.tensor(target), reduction="sum", label_smoothing=smoothing
        )

    def loss_of(inputs, targets, ranks, start):
        sums = [log_prob(inputs, target) for target in targets]
        reference = -log_prob(inputs, targets[0], smoothing)
        order = sorted((at for at, rank in enumerate(ranks) if rank), key=ranks.__getitem__)
        pairs = [(a, b) for a in order for b in order if ranks[a] < ranks[b]]
        if objective == "dpo":
            margins = [(sums[a] - start[a]) - (sums[b] - start[b]) for a, b in pairs]
            original = -functional.logsigmoid(0.1 * torch.stack(margins)).mean()
            return original + 0.2 * reference / len(targets[0])
        if objective == "slic":
            hinges = torch.stack([functional.relu(1 - sums[a] + sums[b]) for a, b in pairs])
            return 10 * hinges.mean() + reference
        scores = torch.stack([0.002 * sums[at] / len(targets[at]) ** 0.5 for at in order])
        hinge = sum(
            functional.margin_ranking_loss(
                scores[:-gap], scores[gap:], torch.ones(len(order) - gap), margin=0.001 * gap
            )
            for gap in range(1, len(order))
        )
        return 500 * hinge + reference / len(targets[0])

    with torch.enable_grad():
        total = sum(loss_of(*each) for each in examples)
        total.backward()
    np.savez(output, **{name: w.grad.numpy() for name, w in model.named_parameters()})
    return total.item()


def example(code, path, texts):
    scope = {"path": path, "texts": texts}
    exec(code, scope)
    return scope["summaries"]


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for line in sys.stdin:
        name, arguments = json.loads(line)
        print(json.dumps(globals()[name](**arguments)), flush=True)
