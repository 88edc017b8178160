"""What the arguments of transformers' trainer, `generate` and example script are called here.

Errors about an unknown param or flag answer from this table, and docs/from-transformers.md is
written from it.
"""

# Their name, and then ours and a remark. Ours is a param, a flag, or nothing if none is needed.
NAMES: dict[str, dict[str, tuple[str, str]]] = {
    "Data": {
        "train_file": ("train_pattern", ""),
        "validation_file": ("dev_pattern", ""),
        "test_file": ("test_pattern", ""),
        "dataset_name": ("train_pattern", "Name a folder that save_to_disk wrote, or a file."),
        "text_column": ("input_field", ""),
        "summary_column": ("target_field", ""),
        "source_prefix": ("input_prefix", ""),
        "max_source_length": ("max_input_len", ""),
        "max_target_length": ("max_target_len", ""),
        "max_eval_samples": ("eval_max_predictions", ""),
        "dataloader_num_workers": ("--train_infeed_parallelism", ""),
        "preprocessing_num_workers": ("--train_infeed_parallelism", ""),
        "group_by_length": ("", "Examples are always packed, which leaves less padding."),
        "pad_to_max_length": ("", "Examples are always packed."),
    },
    "Model": {
        "model_name_or_path": ("--train_init_checkpoint", "Write hf: before the name."),
        "tokenizer_name": ("vocab_filename", "A published model brings its own."),
        "additional_special_tokens": ("add_tokens", "Summaries keep them."),
        "decoder_start_token_id": ("start_id", ""),
        "num_global_tokens": ("global_tokens", ""),
        "d_model": ("hidden_size", ""),
        "d_ff": ("filter_size", ""),
        "d_kv": ("head_size", ""),
        "num_layers": ("num_encoder_layers", "num_decoder_layers is the other half."),
        "encoder_layers": ("num_encoder_layers", ""),
        "decoder_layers": ("num_decoder_layers", ""),
        "num_attention_heads": ("num_heads", ""),
        "dropout_rate": ("dropout", ""),
        "attn_implementation": ("attention", ""),
    },
    "Training": {
        "output_dir": ("--model_dir", ""),
        "overwrite_output_dir": ("--overwrite_output", ""),
        "resume_from_checkpoint": ("", "The same command always resumes its --model_dir."),
        "num_train_epochs": ("num_epochs", ""),
        "max_steps": ("train_steps", ""),
        "per_device_train_batch_size": ("batch_size", ""),
        "per_device_eval_batch_size": ("eval.batch_size", ""),
        "gradient_accumulation_steps": (
            "micro_batch_size",
            "Set batch_size to the whole step's examples, and this to those that fit at once.",
        ),
        "gradient_checkpointing": ("remat", ""),
        "bf16": ("precision", "Set it to bfloat16."),
        "fp16": ("precision", "Set it to float16."),
        "optim": ("optimizer_name", ""),
        "lr_scheduler_type": ("learning_rate_schedule", ""),
        "warmup_steps": ("--train_warmup_steps", ""),
        "max_grad_norm": ("max_gradient_norm", ""),
        "label_smoothing_factor": ("label_smoothing", ""),
        "torch_compile": ("--xla", ""),
        "logging_steps": ("--save_summary_steps", ""),
        "save_steps": ("--save_checkpoints_steps", ""),
        "save_total_limit": ("--keep_checkpoint_max", ""),
        "report_to": ("--callbacks", "TensorBoard's events are always written."),
    },
    "PEFT and distillation": {
        "r": ("lora_rank", ""),
        "lora_r": ("lora_rank", ""),
        "target_modules": ("lora_targets", "The names are ours, as in q_proj v_proj."),
        "lora_dropout": ("", "LoRA has no dropout of its own. The model's applies."),
        "freeze_encoder": ("freeze", "Write freeze=encoder."),
        "freeze_embeds": ("freeze", "Write freeze=embeddings."),
    },
    "Evaluation": {
        "eval_steps": ("--eval_every_steps", ""),
        "eval_strategy": ("--eval_every_steps", "eval_every_ratio takes a share of the run."),
        "metric_for_best_model": ("--best_metric", ""),
        "greater_is_better": ("--best_direction", ""),
        "load_best_model_at_end": ("--best", "Pass it to evaluate, summarize or export."),
        "predict_with_generate": ("", "An evaluation always writes summaries."),
    },
    "Decoding": {
        "num_beams": ("beam_size", ""),
        "generation_num_beams": ("beam_size", ""),
        "length_penalty": ("beam_alpha", "With beam_start=0, the two are the same."),
        "max_new_tokens": ("max_decode_len", ""),
        "min_new_tokens": ("min_decode_len", ""),
        "max_length": ("max_decode_len", "Ours does not count the id that starts a summary."),
        "min_length": ("min_decode_len", "Ours does not count the id that starts a summary."),
        "generation_max_length": ("max_decode_len", ""),
        "do_sample": ("temperature", "Any value above 0 samples."),
        "early_stopping": ("beam_early_stopping", "True is always, and False is heuristic."),
        "forced_bos_token_id": ("forced_first_id", "A published model brings its own."),
        "forced_eos_token_id": ("force_eos", ""),
    },
}


def advice(name: str) -> str:
    """Says what to write in place of a name that users may know, or nothing for any other."""
    if name == "use_float16":
        return "Set precision=float16."
    for names in NAMES.values():
        if name in names:
            ours, remark = names[name]
            kind = "flag" if ours.startswith("--") else "param"
            here = f"here, use the {kind} {ours}" if ours else "here, leave it out"
            return f"That is transformers' name; {here}. {remark}".rstrip()
    return ""
