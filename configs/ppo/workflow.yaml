model:
  class_path: PPO
  init_args:
    total_timesteps: 5_200_000
    learning_rate: {kind: linear, start: 3e-3}
    n_steps: 30
    batch_size: 512
    n_epochs: 2
    gamma: 1
    gae_lambda: 0.9
    max_grad_norm: 1
    net_arch: [32, 32]
    num_threads: 1
data:
  env: lit_rl/Workflow-v0
  num_envs: 256
  eval_episodes: 256
best: {monitor: val/cost_ratio, mode: min}
