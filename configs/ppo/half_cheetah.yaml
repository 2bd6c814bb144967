# Needs the extra `mujoco`.
model:
  class_path: PPO
  init_args:
    total_timesteps: 1_000_000
    learning_rate: {kind: linear, start: 3e-4}
    n_steps: 256
    gamma: 0.98
    gae_lambda: 0.92
    net_arch: [128, 128]
    activation_fn: ReLU
    log_std_init: -1.5
    bounds_coef: 0
data:
  env: HalfCheetah-v5
