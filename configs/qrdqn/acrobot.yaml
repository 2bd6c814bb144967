model:
  class_path: QRDQN
  init_args:
    total_timesteps: 100_000
    learning_rate: {kind: linear, start: 1e-3}
    train_freq: 2
    exploration_steps: 2
    n_quantiles: 10
    dueling: true
    net_arch: [128, 128]
data:
  env: Acrobot-v1
