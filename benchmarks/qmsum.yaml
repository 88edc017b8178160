# Scores the whole-meeting summaries of QMSum (Zhong et al., 2021). Set dev_pattern to its file.
values:
  input_template: "{meeting_transcripts:{speaker}: {content}}"
  target_field: general_query_list.0.answer
  max_target_len: 128
  max_decode_len: 128
  no_repeat_ngram_size: 3
