# LoRA on conversations, or on prompts and answers. Copy this file and edit it, or override it:
#   tunerhub train configs/lora.yaml --model MODEL --data FILE
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
dataset:
  train: [chats.jsonl]
  val_size: 0.05               # held out of training, and evaluated after each epoch
tuner:
  type: lora
  rank: 16
  alpha: 32
  target_modules: all-linear
train:
  max_epochs: 2
  batch_size: 16               # examples in a step, over all GPUs; micro-batches are sized to fit
  optimizer: {type: adamw, lr: 2.0e-4}
  lr_scheduler: {type: cosine}
  hooks:
    checkpoint: {best: loss}   # model/ gets the weights with the lowest validation loss
