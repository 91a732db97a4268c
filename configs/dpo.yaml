# DPO with LoRA, on rows with the columns prompt, chosen and rejected. To go on from a supervised run:
#   tunerhub train configs/dpo.yaml --model runs/sft --data FILE
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct   # as it is at the start, this is also the reference model
dataset:
  train: [pairs.jsonl]
  val_size: 0.05               # held out of training; watch eval_reward_accuracy
trainer:
  type: dpo
  beta: 0.1                    # the higher, the closer the model stays to the reference
train:
  max_epochs: 1
  batch_size: 16               # pairs in a step, over all GPUs
  optimizer: {type: adamw, lr: 1.0e-5}
  lr_scheduler: {type: cosine}
