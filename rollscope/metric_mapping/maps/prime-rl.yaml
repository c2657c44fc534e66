name: prime-rl
marks: [train/agg/**, mismatch_kl/**, Mismatch KL, Max Off-Policy, time/wait_for_batch]
text_marks: ['\bprime_rl\b']
signals:
  reward: [train/agg/all/*/reward/mean, train/agg/effective/*/reward/mean, reward/all/mean, reward/mean]
  sampler_kl_token: [mismatch_kl/all/mean, mismatch_kl/mean, Mismatch KL]
  masked_fraction: [is_masked/mean]
  staleness: [staleness/rollout/max]
  expert_imbalance: [max_vio/mean, Max Vio]  # The worst layer's, averaged over micro-batches.
  router_confidence: [routing_confidence/mean]
  grad_norm: [optim/grad_norm]
  entropy: [entropy/all/mean, entropy/mean]
  response_length: [train/agg/effective/num_output_tokens/mean, decode_len/all/mean, completion_len/mean]
  truncated_fraction: [train/agg/effective/*/is_truncated/mean, is_truncated/all/mean, is_truncated/mean]
  loss: [loss/mean]
  lr: [optim/lr]
  step_seconds: [time/step]
  sync_seconds: [time/broadcast_weights]
slice_pattern: (?!(.*/)?(agg|all|effective)(/|$)).+
slices:
  reward:
    - train/{slice}/all/*/reward/mean
    - train/{slice}/effective/*/reward/mean
    - reward/{slice}/mean
  eval_reward:
    - eval/{slice}/all/*/avg@*
    - eval/{slice}/effective/*/avg@*
    - eval/{slice}/all/avg@*
    - eval/{slice}/effective/avg@*
    - eval/{slice}/avg@*
  entropy: entropy/{slice}/mean
  response_length:
    - train/{slice}/effective/num_output_tokens/mean
    - decode_len/{slice}/mean
  truncated_fraction:
    - train/{slice}/effective/*/is_truncated/mean
    - is_truncated/{slice}/mean
  sampler_kl_token: mismatch_kl/{slice}/mean
  batch_fraction: batch/{slice}
settings:
  optimizer.lr: trainer.optim.lr
  optimizer.max_grad_norm: trainer.optim.max_norm
