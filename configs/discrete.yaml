# One recipe for any task with Discrete actions. Give it `--data.env`.
model:
  class_path: DQN
  init_args:
    total_timesteps: 400_000
    learning_rate: {kind: linear, start: 1.5e-3}
    n_steps: 5
    train_freq: 1
    target_update_interval: 500
    exploration_fraction: 0.15
    exploration_final_eps: 0.03
    dueling: true
    net_arch: [128, 128]
data:
  num_envs: 8
