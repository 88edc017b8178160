"""The judge of `benchmarks/unsupported.py`. Prints whether each article entails its summary."""

import json
import pathlib
import sys

import torch
import transformers

_NAME = "facebook/bart-large-mnli"


def main() -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(_NAME)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        _NAME, dtype=torch.bfloat16
    )

    def entails(article: str, summary: str) -> bool:
        ids = tokenizer(article, summary, truncation="only_first", return_tensors="pt")
        return bool(model(**ids).logits.argmax() == model.config.label2id["entailment"])

    with torch.inference_mode():
        print(
            json.dumps(
                [entails(*pair) for pair in json.loads(pathlib.Path(sys.argv[1]).read_text())]
            )
        )


if __name__ == "__main__":
    main()
