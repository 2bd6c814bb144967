# It needs the extra `agents`.
model:
  class_path: PPO
  init_args:
    total_timesteps: 600_000
    learning_rate: {kind: linear, start: 1.5e-3}
    n_steps: 52
    batch_size: 512
    n_epochs: 5
    gamma: 0.9
    gae_lambda: 0.8
    ent_coef: {kind: linear, start: 0.02}
    activation_fn: ReLU
    net_arch: [128, 128]
data:
  env: mpe/simple_spread-v4
  num_envs: 32
