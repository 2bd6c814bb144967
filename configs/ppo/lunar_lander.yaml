# Needs the extra `box2d`.
model:
  class_path: PPO
  init_args:
    total_timesteps: 1_000_000
    learning_rate: {kind: linear, start: 1e-3}
    n_steps: 512
    gamma: 0.999
    gae_lambda: 0.98
    n_epochs: 5
    ent_coef: {kind: linear, start: 0.01}
data:
  env: LunarLander-v3
  num_envs: 16
