# A classifier on a small encoder, from rows with a text and a label. It trains in minutes on a CPU.
#   tunerhub train configs/classify.yaml --data FILE
model:
  name: sentence-transformers/all-MiniLM-L6-v2
dataset:
  train: [labelled.csv]
  val_size: 0.1                # held out of training; watch eval_accuracy and eval_f1
trainer:
  type: classify
tuner:
  type: full                   # the model is small, and the result then opens anywhere as it is
train:
  max_epochs: 4
  batch_size: 32               # texts in a step, over all GPUs
  optimizer: {type: adamw, lr: 2.0e-4}
  lr_scheduler: {type: linear}
  warmup_ratio: 0.1
