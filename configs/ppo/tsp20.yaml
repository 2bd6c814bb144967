model:
  class_path: PPO
  init_args:
    total_timesteps: 300_000
    learning_rate: {kind: linear, start: 2e-3}
    n_steps: 20
    n_epochs: 2
    gamma: 1
    attention: {width: 32, layers: 1, heads: 2, hidden: 64}
data:
  env: lit_rl/TSP-v0
  num_envs: 128
  eval_episodes: 256
