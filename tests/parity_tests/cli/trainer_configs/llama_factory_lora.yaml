### LoRA with LLaMA-Factory, for transformers 4. Its length is in epochs.
model_name_or_path: models/small-8b
stage: sft
do_train: true
finetuning_type: lora
lora_rank: 16
lora_target: all
loraplus_lr_embedding: 1.0e-6
use_galore: false
galore_rank: 16

dataset: support_tickets
template: default
cutoff_len: 1024
max_samples: 20000
output_dir: saves/lora
plot_loss: true
save_steps: 200

per_device_train_batch_size: 2
gradient_accumulation_steps: 4
learning_rate: 1.0e-4
num_train_epochs: 2.0
lr_scheduler_type: cosine
warmup_ratio: 0.1
resume_from_checkpoint: null
