# Supervised fine-tuning with TRL, for transformers 5.
model_name_or_path: models/small-1b
attn_implementation: sdpa
dataset_name: data/chats
max_length: 4096
packing: true

learning_rate: 2e-5
lr_scheduler_type: cosine_with_min_lr
lr_scheduler_kwargs:
  min_lr_rate: 0.1
warmup_steps: 0.03
weight_decay: 0.1
adam_beta2: 0.95
max_steps: 1250
per_device_train_batch_size: 4
gradient_accumulation_steps: 8
gradient_checkpointing: true
gradient_checkpointing_kwargs:
  use_reentrant: false

bf16: true
logging_steps: 10
save_strategy: steps
output_dir: runs/sft
report_to: [tensorboard]
