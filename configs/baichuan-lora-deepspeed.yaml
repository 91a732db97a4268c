# Baichuan-7B from ModelScope's hub, over its bundled configuration.json. Needs the plugin tunerhub-baichuan and the
# extra `modelscope`. ModelScope's flags override any of this, and --dataset_json_file mixes sources.
# With DeepSpeed: --nproc-per-node 8 --deepspeed configs/deepspeed-zero2-offload.json
model:
  name: modelscope://baichuan-inc/baichuan-7B
  dtype: bf16
  device_map: null             # auto spreads the layers over one process's GPUs
dataset:
  train: modelscope://modelscope/chinese-poetry-collection
  val: ${dataset.train}        # its test split
  val_fallback: 0.05           # held out of data that has no such split
preprocessor:
  src_txt: text1
  tgt_txt: text2
  sequence_length: 128
  plugins:
    special_tokens:
      missing: [pad_token, eos_token, bos_token, unk_token]   # added as [PAD], </s>, <s> and <unk>
      init: mean
tuner:
  type: lora
  rank: 32
  alpha: 32
  dropout: 0.05
  target_modules: [W_pack]     # its three blocks, q, k and v, each get an adapter
train:
  max_epochs: 2
  batch_size: 8
  optimizer: {type: AdamW, lr: 2.0e-5}
  lr_scheduler: {type: CosineAnnealingLR, T_max: 2}   # in epochs; the rate moves at every update
  hooks:
    evaluation: {interval: epoch, metrics: [perplexity]}
    checkpoint: {best: perplexity}
