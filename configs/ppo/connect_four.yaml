# It needs the extra `agents`.
model:
  class_path: PPO
  init_args:
    total_timesteps: 1_200_000
    learning_rate: {kind: linear, start: 1e-3}
    n_steps: 32
    batch_size: 512
    n_epochs: 3
    gamma: 0.97
    gae_lambda: 0.8
    ent_coef: {kind: linear, start: 0.06, end: 0.02}
    activation_fn: ReLU
    net_arch: {shared: [512, 256], pi: [], vf: []}
data:
  env: classic/connect_four-v3
  num_envs: 128
  eval_episodes: 100
  opponent_every: 100_000
