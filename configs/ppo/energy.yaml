model:
  class_path: PPO
  init_args:
    total_timesteps: 6_000_000
    learning_rate: {kind: cosine, start: 2e-3}
    n_steps: 24
    batch_size: 1024
    n_epochs: 4
    gamma: 0.98
    gae_lambda: 0.8
    ent_coef: {kind: linear, start: 0.01, end_fraction: 0.7}
    squash_output: true
    net_arch: [64, 64]
    activation_fn: ReLU
    log_std_init: -0.7
    bounds_coef: 0
data:
  env: lit_rl/EnergyDispatch-v0
  env_kwargs: {horizon: 12}
  num_envs: 256
  eval_episodes: 256
