# ChatGLM-6B in 8 bits with LoRA, on data that is already tokenized. Needs the plugin tunerhub-chatglm.
# To go on from a torch.save of the trained weights: --cfg tuner.init_from=chatglm-lora.pt
model:
  name: THUDM/chatglm-6b
dataset:
  train: data/alpaca           # a save_to_disk folder with input_ids, and labels or the prompt's length in seq_len
preprocessor:
  type: tokenized
tuner:
  type: qlora
  bits: 8
  rank: 8
  alpha: 32
  dropout: 0.1
  target_modules: [query_key_value]
train:
  gradient_checkpointing: true # the loss is always taken in fp32
