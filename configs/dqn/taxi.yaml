model:
  class_path: DQN
  init_args:
    total_timesteps: 100_000
    learning_rate: {kind: linear, start: 1e-3}
    gamma: 0.95
    train_freq: 2
    exploration_fraction: 0.4
    exploration_final_eps: 0.1
    n_steps: 1
    exploration_steps: 1
    target_update_interval: 500
data:
  env: Taxi-v4
