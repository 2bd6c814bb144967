model:
  class_path: PPO
  init_args:
    total_timesteps: 200_000
    learning_rate: {kind: linear, start: 2e-3}
    gamma: 0.9
    batch_size: 128
    log_std_init: -0.5
data:
  env: Pendulum-v1
