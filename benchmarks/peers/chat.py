"""The peer of `benchmarks/chat.py`. Takes a job as a JSON file, and prints its result as JSON."""

import json
import pathlib
import sys
import time
from typing import Any

import peft
import torch
import transformers


def prompt_ids(tokenizer: Any, messages: list[str]) -> list[list[int]]:
    chats = [[{"role": "user", "content": message}] for message in messages]
    return list(tokenizer.apply_chat_template(chats, add_generation_prompt=True).input_ids)


def train(model: Any, tokenizer: Any, job: dict[str, Any]) -> dict[str, Any]:
    """Each batch is of like lengths already, and padded on the left."""
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=job["lora_rank"], target_modules="all-linear")
    model = peft.get_peft_model(model, lora).train()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer, batches = torch.optim.AdamW(trained, 1e-4, fused=True), []
    for pairs in job["batches"]:
        prompts = prompt_ids(tokenizer, [message for message, _ in pairs])
        answers = [[*tokenizer(text).input_ids, tokenizer.eos_token_id] for _, text in pairs]
        ids = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
        batch = dict(tokenizer.pad({"input_ids": ids}, return_tensors="pt"))
        kept = max(map(len, answers)) + 1
        width = kept if job["logits_to_keep"] else max(map(len, ids))
        batch["labels"] = torch.tensor([[-100] * (width - len(own)) + own for own in answers])
        batches.append(batch | ({"logits_to_keep": kept} if job["logits_to_keep"] else {}))

    def step(batch: dict[str, Any]) -> None:
        with torch.autocast("cpu", torch.bfloat16, enabled=job["precision"] == "bfloat16"):
            loss = model(**batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    step(batches[0])
    start = time.perf_counter()
    for batch in batches:
        step(batch)
    return {"seconds": time.perf_counter() - start}


def generate(model: Any, tokenizer: Any, job: dict[str, Any]) -> dict[str, Any]:
    prompts, size = prompt_ids(tokenizer, job["messages"]), job["batch_size"]
    order = sorted(range(len(prompts)), key=lambda at: len(prompts[at]))
    model.generate(**tokenizer("Reads the weights.", return_tensors="pt"), max_new_tokens=4)
    summaries: dict[int, str] = {}
    start = time.perf_counter()
    for some in (order[at : at + size] for at in range(0, len(order), size)):
        batch = tokenizer.pad({"input_ids": [prompts[at] for at in some]}, return_tensors="pt")
        ids = model.generate(**batch, **job["options"])[:, batch.input_ids.shape[1] :]
        texts = tokenizer.batch_decode(ids, skip_special_tokens=True)
        summaries.update(zip(some, texts, strict=True))
    return {
        "seconds": time.perf_counter() - start,
        "summaries": [summaries[at] for at in sorted(order)],
    }


def main() -> None:
    job = json.loads(pathlib.Path(sys.argv[1]).read_text())
    model = transformers.AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"], padding_side="left")
    print(json.dumps((train if "batches" in job else generate)(model, tokenizer, job)))


if __name__ == "__main__":
    main()
