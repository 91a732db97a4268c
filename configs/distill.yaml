# Distillation with LoRA, on rows with answers or on prompts alone:
#   tunerhub train configs/distill.yaml --model STUDENT --data FILE --cfg trainer.teacher=TEACHER
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
dataset:
  train: [rows.jsonl]
  val_size: 0.05               # held out of training; eval_loss is the divergence from the teacher
trainer:
  type: distill
  teacher: HuggingFaceTB/SmolLM2-360M-Instruct   # it must have the student's vocabulary
  teacher_bits: null           # 4 makes a large teacher fit
  divergence: forward          # or reverse, which suits prompts alone; or jsd
  on_policy: auto              # the student's own samples for prompts alone, and else the rows' answers
  max_new_tokens: 256
train:
  max_epochs: 1
  batch_size: 16
  optimizer: {type: adamw, lr: 2.0e-4}
  lr_scheduler: {type: cosine}
