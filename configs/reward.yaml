# A reward model with LoRA, from rows with the columns prompt, chosen and rejected.
#   tunerhub train configs/reward.yaml --model MODEL --data FILE
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct   # or a supervised run
dataset:
  train: [pairs.jsonl]
  val_size: 0.05               # held out of training; watch eval_reward_accuracy
trainer:
  type: reward
train:
  max_epochs: 1                # with more, a reward model soon learns its pairs by heart
  batch_size: 16               # pairs in a step, over all GPUs
  optimizer: {type: adamw, lr: 1.0e-4}
  lr_scheduler: {type: cosine}
