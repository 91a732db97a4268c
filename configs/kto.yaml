# KTO with LoRA, on rows with the columns prompt, completion and a true or false label. To go on from a supervised run:
#   tunerhub train configs/kto.yaml --model runs/sft --data FILE
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct   # as it is at the start, this is also the reference model
dataset:
  train: [feedback.jsonl]
  val_size: 0.05               # held out of training; eval_desirable_reward should end above eval_undesirable_reward
trainer:
  type: kto
  beta: 0.1                    # the higher, the closer the model stays to the reference
  desirable_weight: 1.0        # the audit says what to set if one kind of answer is rare
  undesirable_weight: 1.0
train:
  max_epochs: 1
  batch_size: 16               # answers in a step, over all GPUs
  optimizer: {type: adamw, lr: 1.0e-5}
  lr_scheduler: {type: cosine}
