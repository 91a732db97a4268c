# LoRA on an image-text model, for rows with an `images` column or with image parts in their messages:
#   tunerhub train configs/images.yaml --model MODEL --data FILE
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
dataset:
  train: [pictures.jsonl]      # an image's relative path starts at this file's folder, or at dataset.image_folder
  val_size: 0.05
preprocessor:
  max_pixels: 262144           # 512 x 512; small print needs more. `tunerhub preview` shows what an image costs
tuner:
  type: lora
  vision: frozen               # or projector, or all, for images unlike any that the model has seen
train:
  max_epochs: 1
  batch_size: 16
  optimizer: {type: adamw, lr: 2.0e-4}
  lr_scheduler: {type: cosine}
