# GRPO with LoRA, on maths problems with the columns question and answer. It needs the extra `math`.
#   tunerhub train configs/grpo.yaml --model MODEL --data FILE
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct   # it must solve some of the problems already
dataset:
  train: [problems.jsonl]
  val_size: 0.02               # held out of training; watch eval_reward
trainer:
  type: grpo
  rewards:
    math: {column: answer}     # or your own: {type: rewards.py:my_function}
  group_size: 8                # samples of each prompt
  max_new_tokens: 512
  loss: dapo
  beta: 0.0                    # above 0, the model is held near where it began
train:
  max_epochs: 1
  batch_size: 16               # prompts in a step, over all GPUs
  optimizer: {type: adamw, lr: 5.0e-5}
  lr_scheduler: {type: constant}
  hooks:
    rollouts: {interval: 10}   # the samples of every tenth step, in rollouts.jsonl
    checkpoint: {interval: 20m}
