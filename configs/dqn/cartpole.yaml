model:
  class_path: DQN
  init_args:
    total_timesteps: 50_000
    learning_rate: {kind: linear, start: 1e-3}
    n_steps: 5
    train_freq: 2
    exploration_fraction: 0.2
    exploration_steps: 1
    dueling: true
    value_loss: huber
    normalize_observations: false
    net_arch: [128, 128]
data:
  env: CartPole-v1
