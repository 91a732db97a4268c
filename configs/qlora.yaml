# QLoRA: LoRA on a base model that is held in 4 bits. Ask whether it fits your GPU, then train:
#   tunerhub plan configs/qlora.yaml --model MODEL --data FILE --gpu-memory 12GB
#   tunerhub train configs/qlora.yaml --model MODEL --data FILE
model:
  name: Qwen/Qwen2.5-7B-Instruct
dataset:
  train: [chats.jsonl]
  val_size: 0.05               # held out of training, and evaluated after each epoch
preprocessor:
  sequence_length: 2048        # longer rows are cut, which bounds the activations' memory
tuner:
  type: qlora
  bits: 4                      # NF4 with double quantisation; 8 is LLM.int8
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
