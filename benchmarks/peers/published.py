"""The peer of `benchmarks/published.py`. Prints its seconds and its summaries as JSON."""

import json
import pathlib
import sys
import time

import transformers


def main() -> None:
    name, texts, batch_size = json.loads(pathlib.Path(sys.argv[1]).read_text())
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    limit = getattr(model.config, "max_position_embeddings", None)
    model.generate(**tokenizer("Reads the weights.", return_tensors="pt"), max_length=4)

    summaries: dict[str, str] = {}
    start = time.perf_counter()
    by_length = sorted(texts, key=len)
    for at in range(0, len(texts), batch_size):
        some = by_length[at : at + batch_size]
        batch = tokenizer(
            some, truncation=True, max_length=limit, padding=True, return_tensors="pt"
        )
        decoded = tokenizer.batch_decode(model.generate(**batch), skip_special_tokens=True)
        summaries.update(zip(some, decoded, strict=True))
    print(json.dumps([time.perf_counter() - start, [summaries[text] for text in texts]]))


if __name__ == "__main__":
    main()
