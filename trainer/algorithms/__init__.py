"""The mathematics of PPO and GRPO, as pure functions of arrays."""
