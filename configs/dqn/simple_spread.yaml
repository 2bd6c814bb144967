# It needs the extra `agents`.
model:
  class_path: DQN
  init_args:
    total_timesteps: 1_000_000
    learning_rate: {kind: linear, start: 1.5e-3}
    gamma: 0.9
    n_steps: 2
    train_freq: 1
    batch_size: 256
    buffer_size: 500_000
    target_update_interval: 4000
    exploration_fraction: 0.3
    exploration_final_eps: 0.05
    exploration_steps: 1
    dueling: true
    net_arch: [128, 128]
data:
  env: mpe/simple_spread-v4
  num_envs: 8
