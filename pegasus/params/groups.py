"""The params that every run has, grouped by who reads them.

An architecture, an optimizer, an objective and a metric declare theirs beside their own code.
"""

import dataclasses

from pegasus.params.fields import NO_LIMIT, Use, param

MOST_TASKS = 55  # Their ids are 50 to 104.


@dataclasses.dataclass
class Architecture:
    model_name: str = param(
        "transformer", "transformer, t5, bart, pegasus_x, llama, t5gemma or your own."
    )
    hidden_size: int = param(1024, "Width of the model.", at_least=2, limit=2**16)
    filter_size: int = param(4096, "Width inside the feed-forward layers.", at_least=1, limit=2**18)
    num_heads: int = param(16, "Attention heads.", at_least=1, limit=1024)
    num_encoder_layers: int = param(
        16, "Depth of the encoder. llama has 0.", at_least=0, limit=1024
    )
    num_decoder_layers: int = param(16, "Depth of the decoder.", at_least=1, limit=1024)
    activation: str = param(
        "relu", "The feed-forward activation.", choices=("relu", "gelu", "gelu_tanh", "silu")
    )
    layer_norm_epsilon: float = param(1e-12, "Added to the variance in each norm.", above=0)
    vocab_convention: str = param(
        "pegasus",
        "Whose rules for ids, truncation and special tokens apply to a SentencePiece model.",
        choices=("pegasus", "transformers", "t5"),
    )
    vocab_rows: int = param(
        0, "Rows of the embedding, before add_tokens. 0 means one an id.", at_least=0, limit=10**7
    )
    add_tokens: str = param("", "Tokens to add, with spaces between them. \\n is the line feed.")
    pad_id: int = param(0, "The id of padding.", at_least=0)
    eos_id: int = param(1, "The id that ends a text.", at_least=0)
    other_eos_ids: str = param("", "Ids that end a summary too, with spaces between them.")
    start_id: int = param(0, "The id that the decoder starts from.", at_least=0)
    forced_first_id: int = param(-1, "The first id of every summary. -1 means any.", at_least=-1)


@dataclasses.dataclass
class Data:
    dev_share: float = param(
        0.05, "The share to hold out if dev_pattern is empty.", at_least=0, below=1
    )
    dev_group_field: str = param("", "Rows that agree in this column are held out together.")
    input_field: str = param("", "The column of the inputs. Empty means a well-known name.")
    input_template: str = param("", "Makes an input of several columns, as in {query} {text}.")
    target_field: str = param("", "The column of the targets.")
    rejected_field: str = param("", "A column of summaries that are worse than the targets.")
    candidate_fields: str = param(
        "", "Columns of summaries to rank, with commas between them. Each may hold a list."
    )
    field_fallback: bool = param(
        False,
        "A dev set or a set of a mixture that lacks the named columns is read by well-known ones.",
        mutable_on_resume=True,
    )
    target_lists: str = param(
        "auto",
        "What a list in the target column holds. auto refuses a list of several texts.",
        choices=("auto", "sentences", "references"),
    )
    text_encoding: str = param("", "The encoding of files without a BOM. Empty means UTF-8.")
    max_bad_records: int = param(
        0, "Malformed records to skip.", at_least=0, limit=NO_LIMIT, mutable_on_resume=True
    )
    end_cut_targets: bool = param(False, "A hub model's cut target ends with an EOS.")
    length_bucket_size: int = param(
        0, "Above 0, an input starts with its target's length, in units of this.", at_least=0
    )
    add_task_id: bool = param(False, "Start each input with the id of its data set.")
    input_prefix: str = param("", "Words to put before each input, such as summarize:.")
    chat_template: str = param("", "A Jinja template that makes a prompt of the prefix and input.")
    vocab_filename: str = param(
        "",
        "A SentencePiece model or a tokenizer.json. Empty means the checkpoint's, or a new one.",
        mutable_on_resume=True,
    )
    vocab_size: int = param(8000, "Most pieces in a new vocabulary.", at_least=16, at_most=10**6)
    encoder_type: str = param(
        "sentencepiece_newline",
        "The first choice keeps line feeds as <n>. The others read them as spaces, and the last "
        "still writes <n> as a line feed.",
        choices=("sentencepiece_newline", "sentencepiece", "sentencepiece_newline_output"),
    )


@dataclasses.dataclass
class Batches:
    max_input_len: int = param(512, "Inputs are cut to this many ids.", at_least=1, limit=2**20)
    max_target_len: int = param(64, "Targets are cut to this many ids.", at_least=1, limit=2**20)
    batch_size: int = param(8, "Examples for each shard in each step.", at_least=1, limit=2**16)
    micro_batch_size: int = param(
        0,
        "Above 0, a device holds at most this many full-length examples at a time.",
        at_least=0,
        limit=2**16,
        mutable_on_resume=True,
    )
    label_smoothing: float = param(0.1, "Label smoothing of the loss.", at_least=0, below=1)
    seed: int = param(
        0, "Seeds weights, data order, dropout and sampling.", at_least=0, below=2**31
    )
    precision: str = param(
        "",
        "The type of the matrix products. Empty means what the original used on that device.",
        choices=("auto", "float32", "tensorfloat32", "bfloat16", "float16"),
        mutable_on_resume=True,
    )
    attention: str = param(
        "auto",
        "auto uses a fused kernel where the device has one, except in float32.",
        choices=("auto", "fused", "plain"),
        mutable_on_resume=True,
    )


@dataclasses.dataclass
class Training:
    train_pattern: str = param("", "The training data: a file, a glob or a pattern.")
    train_steps: int = param(
        0, "Length of the run in steps.", at_least=0, limit=NO_LIMIT, mutable_on_resume=True
    )
    num_epochs: float = param(
        0.0, "Length of the run in epochs.", at_least=0, limit=10**9, mutable_on_resume=True
    )
    fit_to_data: bool = param(
        False,
        "A new run chooses the lengths, added tokens and search that you leave unset.",
        mutable_on_resume=True,
    )
    objective: str = param(
        "",
        "The loss: likelihood, distillation, brio, slic or dpo. Empty means distillation with a "
        "teacher, dpo with rejected_field, brio with candidates, and else likelihood.",
    )
    rank_by: str = param(
        "", "The score that orders the candidates. Without candidate_fields, the model writes them."
    )
    num_candidates: int = param(
        8, "How many it writes, or the most that a row may have.", at_least=2, limit=256
    )
    candidate_diversity: float = param(
        1.0, "What a beam pays for an id that another beam has just chosen.", above=0
    )
    teacher: str = param("", "A run, a checkpoint or hf:NAME to distil from.")
    optimizer_name: str = param("adafactor", "adafactor or adamw.")
    learning_rate: float = param(1e-4, "The peak rate.", at_least=0)
    learning_rate_schedule: str = param("rsqrt", "rsqrt, constant, linear, cosine or your own.")
    warmup_ratio: float = param(0.0, "Share of the run that warms up.", at_least=0, at_most=1)
    weight_decay: float = param(0.0, "A step shrinks matrices by this times the rate.", at_least=0)
    max_gradient_norm: float = param(
        0.0, "Above 0, the gradient is clipped to this global norm.", at_least=0, limit=NO_LIMIT
    )
    dropout: float = param(0.1, "Dropout rate.", at_least=0, below=1)
    attention_dropout: float = param(
        -1.0, "Dropout rate of attention weights. -1 follows dropout.", at_least=-1, below=1
    )
    weight_averaging_decay: float = param(
        0.0, "Above 0, a moving average of the weights is kept and evaluated.", at_least=0, below=1
    )
    freeze: str = param("", "Weights that stay fixed: embeddings, encoder, or patterns of names.")
    lora_rank: int = param(0, "Above 0, train LoRA at this rank.", at_least=0, limit=2**12)
    lora_alpha: float = param(32.0, "LoRA's product is multiplied by this over lora_rank.", above=0)
    lora_targets: str = param("", "The layers that get LoRA, as in q_proj v_proj. Empty means all.")
    shrink: bool = param(
        False, "Start from evenly spaced layers of a deeper checkpoint.", mutable_on_resume=True
    )
    remat: bool = param(False, "Recompute activations for the gradient.", mutable_on_resume=True)


@dataclasses.dataclass
class Evaluation:
    dev_pattern: str = param("", "The validation data. Empty means dev_share of the training data.")
    test_pattern: str = param("", "The test data.")
    reference_fields: str = param("", "Columns of references, with commas between them.")
    eval_max_predictions: int = param(
        0,
        "Above 0, score a sample of this size. 0 scores all, but 1,000 during training. -1 always "
        "scores all.",
        at_least=-1,
        limit=NO_LIMIT,
    )
    eval_every_ratio: float = param(
        0.0, "Share of the run between evaluations.", at_least=0, at_most=1
    )
    task_id: int = param(0, "With add_task_id, the task to perform.", at_least=0, below=MOST_TASKS)
    bucket_decode_len: int = param(
        0, "With length_bucket_size, the length to ask for. 0 is half max_target_len.", at_least=0
    )
    long_inputs: str = param(
        "truncate", "chunk summarizes a long input in parts.", choices=("truncate", "chunk")
    )
    max_decode_len: int = param(64, "Most ids in a summary.", at_least=1, limit=2**20)
    min_decode_len: int = param(0, "Fewest ids before the EOS.", at_least=0, limit=2**16)
    no_repeat_ngram_size: int = param(
        0, "Above 0, no n-gram of this size repeats.", at_least=0, limit=1024
    )
    repetition_penalty: float = param(1.0, "Above 1, ids are less likely to repeat.", above=0)
    force_eos: bool = param(False, "The last id that max_decode_len allows is always the EOS.")
    search_rules: str = param(
        "pegasus",
        "Whose rules for beams, repeats and sampling apply.",
        choices=("pegasus", "transformers"),
    )
    beam_size: int = param(1, "Beams. 1 is greedy.", at_least=1, limit=256)
    beam_start: int = param(5, "Offset in the beam's length penalty.", at_least=0)
    beam_alpha: float = param(0.8, "Exponent of the beam's length penalty.", limit=100)
    beam_min: int = param(0, "Beams shorter than this are penalised.", at_least=0)
    beam_max: int = param(-1, "Above 0, beams longer than this are penalised.", at_least=-1)
    unfinished_beams_compete: bool = param(False, "A beam that max_decode_len cuts off may win.")
    beam_early_stopping: str = param(
        "never",
        "Applies once beam_size beams have ended. never searches until the best is certain. always "
        "stops at once. heuristic stops when no live beam leads.",
        choices=("never", "always", "heuristic"),
    )
    rerank: str = param(
        "",
        "Takes the most faithful of several candidates, or with mbr the one most like the others.",
        choices=("faithfulness", "mbr"),
    )
    rerank_candidates: int = param(
        0, "How many those are. 0 means all the beams, or 4 samples.", at_least=0, limit=256
    )
    temperature: float = param(0.0, "Sampling temperature. 0 does not sample.", at_least=0)
    top_k: int = param(0, "Above 0, sample from this many ids.", at_least=0)
    top_p: float = param(0.0, "Above 0, sample from this much mass.", at_least=0, at_most=1)


USES: dict[type, Use] = {
    Architecture: "architecture",
    Data: "shared",
    Batches: "eval_may_override",
    Training: "training",
    Evaluation: "evaluation",
}


def _share(default: float, meaning: str) -> float:
    share: float = param(default, meaning, at_least=0, at_most=1)
    return share


_ROUGE_STRATEGIES = ("dynamic_rouge", "rouge", "greedy_rouge", "continuous_rouge")


@dataclasses.dataclass
class Pretraining:
    """Only the presets of gap-sentence pre-training have these."""

    max_total_words: int = param(
        0, "Above 0, cut documents to this many words.", at_least=0, limit=NO_LIMIT
    )
    pretrain_target_filter_min: int = param(0, "Skip targets of at most this many ids.", at_least=0)
    parser_strategy: str = param(
        "dynamic_rouge",
        "How gaps are chosen.",
        choices=(*_ROUGE_STRATEGIES, "random", "lead", "hybrid", "none"),
    )
    parser_sentence_end: str = param(
        "pegasus", "Whose rules say where a sentence ends.", choices=("pegasus", "unicode")
    )
    parser_masked_sentence_ratio: float = _share(0.45, "Share of sentences that become gaps.")
    parser_masked_words_ratio: float = _share(0.0, "Share of words that are masked.")
    parser_mask_word_by_msk_token_prob: float = _share(0.8, "Chance that such a word is the mask.")
    parser_mask_word_by_random_token_prob: float = _share(0.1, "Chance that it is random ids.")
    parser_mask_word_by_intact_prob: float = _share(0.1, "Chance that it stays.")
    parser_mask_sentence_by_msk_token_prob: float = _share(0.9, "Chance that a gap is the mask.")
    parser_mask_sentence_by_random_sentence_prob: float = _share(0.0, "Chance that it is swapped.")
    parser_mask_sentence_by_intact_prob: float = _share(0.1, "Chance that it stays in the input.")
    parser_mask_sentence_by_remove_prob: float = _share(0.0, "Chance that it is deleted.")
    parser_rouge_ngrams_size: int = param(1, "N-gram size of the scores.", at_least=1, limit=100)
    parser_rouge_metric_type: str = param(
        "F", "The sentence score.", choices=("F", "precision", "recall")
    )
    parser_rouge_compute_option: str = param(
        "standard", "How repeated n-grams count.", choices=("standard", "deduplicate", "log")
    )
    parser_rouge_stopwords_filename: str = param("english", "Stop words: a file, english or empty.")
    parser_rouge_noise_ratio: float = param(0.2, "Noise on dynamic_rouge's scores.", at_least=0)
    parser_dynamic_mask_min_ratio: float = _share(0.33, "Least factor on dynamic_rouge's share.")
