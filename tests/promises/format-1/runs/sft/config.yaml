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
  - chats.jsonl
  val: []
  val_size: 2
  limit: null
  max_dropped: 0.05
  bad_rows: error
  cache_dir: null
preprocessor:
  type: auto
  sequence_length: auto
  overflow: cut
  plugins:
    special_tokens:
      type: special_tokens
      add:
      - <new>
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
  concatenate: false
  system: Be brief.
  chat_template: null
  template_kwargs: {}
  train_on: assistant
  date: '2026-12-25'
tuner:
  type: lora
  rank: 2
  alpha: 32
  dropout: 0.0
  target_modules: all-linear
  init: default
  dora: false
  rslora: false
  lora_plus: 1.0
  modules_to_save: []
  init_from: null
trainer:
  type: auto
  router_loss: 0.0
train:
  work_dir: runs/sft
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
