# The optimizer of train_lm.py, as optax_ext.get_optimizer reads it.
# adamw, adamw_scale, lion, sophia, sophia_g, sam_adamw, prodigy, adafactor_bv, xadam,
# or a twin of torch.optim such as sgd or muon
optimizer: xadam
learning_rate: 5e-3  # 1 for prodigy
weight_decay: 0.1
# max_grad_norm: 1  # XAdam's default. The others do not clip without it.
lr_scheduler: cosine
warmup_steps: 50
total_steps: 1000
# optimizer_kwargs: {with_radam: true}  # Any other option of the optimizer.
