model:
  class_path: DQN
  init_args:
    total_timesteps: 100_000
    learning_rate: {kind: linear, start: 1e-3}
    gamma: 0.95
    train_freq: 2
    batch_size: 128
    exploration_fraction: 0.4
    exploration_final_eps: 0.1
    value_loss: mse
data:
  env: Taxi-v4
