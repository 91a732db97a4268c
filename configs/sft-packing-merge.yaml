# Any causal model on one column of text. Rows are packed without seeing each other, and each ends with EOS.
# A quick trial on 100 rows a split:  --cfg dataset.limit=100
# Another data set:                   --data NAME, with its text in preprocessor.src_txt
model:
  name: EleutherAI/pythia-1b-deduped
  revision: null
  dtype: auto
  attn_implementation: auto
dataset:
  train: vwxyzjn/summarize_from_feedback_tldr_3_filtered_oai_preprocessing_1706381144
  val: ${dataset.train}        # its validation split; {name: ..., split: test} names another
  val_fallback: 0.05           # held out of data that has no such split
preprocessor:
  type: text
  src_txt: query_reference_response   # for hh-rlhf, "{prompt}{chosen}"
  sequence_length: 512
  plugins:
    special_tokens:
      pad_token: "<|padding|>"
tuner:
  type: lora                   # or full, or qlora with bits: 4 or 8
train:
  packing: auto                # off pads the rows
  hooks:
    export:
      merge: true              # into export/ in the run's folder
      push: null               # owner/name uploads it privately, except in a quick trial
