# It needs the extra `agents`.
model:
  class_path: PPO
  init_args:
    total_timesteps: 1_000_000
    learning_rate: {kind: linear, start: 1.5e-3}
    n_steps: 32
    batch_size: 512
    n_epochs: 4
    gamma: 1
    gae_lambda: 0.8
    ent_coef: 0.1
    activation_fn: ReLU
    net_arch: [128, 128]
data:
  env: classic/tictactoe-v3
  num_envs: 128
  eval_episodes: 200
  opponent_every: 50_000
