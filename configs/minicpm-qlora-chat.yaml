# MiniCPM-2B on conversations, with loss on the assistant's turns. Needs the plugin tunerhub-minicpm, which brings
# the template with <用户> and <AI>.
# One switch picks the tuner: --cfg tuner.type=lora, or tuner.type=full
model:
  name: openbmb/MiniCPM-2B-sft-bf16
  dtype: auto                  # or bf16, fp16, fp32
dataset:
  train: data/AdvertiseGenChatML   # a folder with train.json and dev.json, each an array of `messages` rows
  val: ${dataset.train}            # the same folder's dev.json; --val-data names another file
  val_fallback: 0.05               # held out of data that has no such split
preprocessor:
  type: chat
  train_on: assistant
  sequence_length: 512
tuner:
  type: qlora
  bits: 4                      # NF4 with double quantisation
  rank: 8
  alpha: 32
  dropout: 0.1
  init: gaussian
  target_modules: [q_proj, v_proj]
