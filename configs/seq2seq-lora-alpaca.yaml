# LoRA on an encoder-decoder that was pre-trained with span corruption. It is tested on a tiny T5Gemma.
# This model runs its own code, which you allow with: --cfg model.trust_remote_code=true
# For plain T5 or BART, set the three affixes to null and tuner.target_modules to all-linear.
model:
  name: yandex/AliceAI-T5-35B-A0.6B
  dtype: bf16
  attn_implementation: eager
dataset:
  train:
    - name: tatsu-lab/alpaca   # the source is the instruction, then a blank line and the input if there is one
      revision: dce01c9b08f87459cf36a430d809084718273017
preprocessor:
  type: seq2seq
  source_prefix: "[_S_]"
  source_suffix: "<SPAN#0>"
  decoder_prefix: "<SPAN#0>"
  sequence_length: 512         # the two affixes and at most 510 tokens of source
  target_length: 128           # the decoder's BOS, its prefix and at most 126 tokens of target
tuner:
  type: lora
  rank: 16
  alpha: 32
  dropout: 0.05
  target_modules: [q_proj, k_proj, v_proj, o_proj]
train:
  seed: 42
  batch_size: 4
  max_steps: 20
  optimizer: {type: adamw, lr: 2.0e-4}
  lr_scheduler: {type: constant}
  warmup_steps: 0
  gradient_checkpointing: true # never the reentrant kind
