model:
  class_path: SAC
  init_args:
    total_timesteps: 3_000_000
    learning_rate: {kind: linear, start: 1e-3}
    critic_learning_rate: {kind: linear, start: 2e-3}
    ent_coef: {kind: cosine, start: 0.08, end: 0.001, end_fraction: 0.8}
    n_critics: 1
    gamma: 0.8
    tau: 0.02
    buffer_size: 50_000
    learning_starts: 4000
    batch_size: 128
    gradient_steps: 8
    normalize_observations: true
    net_arch: {pi: [96, 96], qf: [128, 128]}
data:
  env: lit_rl/EnergyDispatch-v0
  env_kwargs: {horizon: 12}
  num_envs: 64
  eval_episodes: 256
