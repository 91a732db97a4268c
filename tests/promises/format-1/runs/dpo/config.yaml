hub: huggingface
model:
  name: base
  type: auto
  revision: null
  base: null
  tokenizer: null
  dtype: auto
  attn_implementation: auto
  device_map: null
  config_overrides: {}
  trust_remote_code: false
  use_config: true
dataset:
  train:
  - pairs.jsonl
  val: []
  val_size: 2
  limit: null
  max_dropped: 0.05
  bad_rows: error
  cache_dir: null
preprocessor:
  type: preference
  sequence_length: auto
  overflow: cut
  plugins:
    special_tokens:
      type: special_tokens
      add: []
      words: []
      pad_token: null
      eos_token: null
      bos_token: null
      unk_token: null
      missing:
      - pad_token
      - eos_token
      train: []
      init: mean
  src_txt: null
  tgt_txt: null
  system: null
  chat_template: null
  template_kwargs: {}
  train_on: assistant
  date: '2026-12-25'
  rejected_txt: null
tuner:
  type: full
trainer:
  type: dpo
  router_loss: 0.0
  beta: 0.1
  loss: sigmoid
  label_smoothing: 0.0
  sft_weight: 0.0
  per_token: false
train:
  work_dir: runs/dpo
  seed: 42
  device: auto
  max_epochs: 1
  max_steps: 2
  steps_per_epoch: null
  batch_size: 4
  micro_batch_tokens: auto
  shuffle: true
  drop_last: false
  packing: auto
  gradient_checkpointing: auto
  compile: false
  max_grad_norm: 1.0
  optimizer:
    type: adamw
    lr: 0.01
    weight_decay: 0.0
    betas:
    - 0.9
    - 0.999
    eps: 0.0001
    amsgrad: false
    foreach: null
    fused: null
  lr_scheduler:
    type: constant
  warmup_ratio: 0.03
  warmup_steps: 0
  warmup_curve: null
  timeout: 600.0
  hooks:
    logging:
      type: logging
      interval: 1
    checkpoint:
      type: checkpoint
      interval: 200
      keep: 2
      best: null
    evaluation:
      type: evaluation
      interval: epoch
      metrics:
      - loss
      at_start: false
      max_new_tokens: null
    report: null
