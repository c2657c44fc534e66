# Rollscope's own W&B mirror, whose metrics are the signals.
name: rollscope-wandb
extends: generic
marks: [sampler_gap_abs, kl_stderr, zero_advantage_fraction, peak_memory_bytes, kept_fraction]
weight: 10
