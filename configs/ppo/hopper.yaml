# Needs the extra `mujoco`.
model:
  class_path: PPO
  init_args:
    total_timesteps: 1_000_000
    learning_rate: {kind: linear, start: 5e-4}
    n_steps: 512
    gamma: 0.995
    log_std_init: -0.7
    bounds_coef: 0
data:
  env: Hopper-v5
